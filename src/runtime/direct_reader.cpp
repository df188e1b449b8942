#include "runtime/direct_reader.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit {
namespace {

constexpr uint64_t kSectorBytes = 4 * kKiB;  // Direct I/O aligns offsets, lengths and memory.
constexpr size_t kReadsInFlight = 8;
constexpr size_t kMaxRequests = 1024;

// Longer reads are faster, but the ring needs enough blocks to refill some while others are used.
uint64_t block_bytes_for(uint64_t buffer_bytes) {
  return std::clamp(std::bit_floor(buffer_bytes / kReadsInFlight), 256 * kKiB, 2 * kMiB);
}

// Huge pages give the disk few, long segments to fill, which can raise its speed by half.
std::byte* allocate_blocks(uint64_t bytes) {
  constexpr uint64_t kHugePage = 2 * kMiB;
  void* memory = std::aligned_alloc(kHugePage, round_up(bytes, kHugePage));
  if (memory == nullptr) fail<IoError>("the system refused the memory for direct I/O");
  ::madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return static_cast<std::byte*>(std::memset(memory, 0, bytes));
}

/// Removes the first block from the first range, and returns that block.
StoredRange pop_block(boost::circular_buffer<StoredRange>& ranges, uint64_t block_bytes) {
  StoredRange& rest = ranges.front();
  const StoredRange first{rest.shard, rest.offset, std::min(rest.bytes, block_bytes)};
  rest.offset += first.bytes;
  rest.bytes -= first.bytes;
  if (rest.bytes == 0) ranges.pop_front();
  return first;
}

template <typename Read>
double bytes_per_second(std::span<const StoredRange> ranges, const Read& read) {
  const auto start = std::chrono::steady_clock::now();
  uint64_t bytes = 0;
  for (const StoredRange& range : ranges) bytes += range.bytes;
  read(ranges);
  return static_cast<double>(bytes) /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

DirectReader::DirectReader(std::span<const File> files, uint64_t buffer_bytes)
    : files_(files),
      block_bytes_(block_bytes_for(buffer_bytes)),
      block_stride_(block_bytes_ + kSectorBytes),
      states_(std::max<uint64_t>(buffer_bytes / block_stride_, 2), BlockState::pending),
      memory_(allocate_blocks(states_.size() * block_stride_), std::free),
      requested_(kMaxRequests),
      unread_(kMaxRequests) {
  // This path reaches a file even if it has been renamed, or never had a name.
  for (const File& file : files)
    direct_files_.emplace_back(fmt::format("/proc/self/fd/{}", file.descriptor()),
                               O_RDONLY | O_DIRECT);
  try {
    while (threads_.size() < std::min(kReadsInFlight, states_.size()))
      threads_.emplace_back([this] { read_blocks(); });
  } catch (const std::system_error& error) {
    stop();
    fail<IoError>("cannot start a thread to read from disk: {}", error.what());
  }
}

DirectReader::~DirectReader() {
  stop();
}

void DirectReader::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::span<std::byte> DirectReader::block(uint64_t number) {
  return {memory_.get() + number % states_.size() * block_stride_, block_stride_};
}

void DirectReader::request(const StoredRange& range) {
  const std::lock_guard lock(mutex_);
  if (requested_.full() || range.bytes == 0) return;
  requested_.push_back(range);
  unread_.push_back(range);
  if (blocks_started_ - blocks_taken_ < states_.size()) has_work_.notify_one();
}

void DirectReader::read_blocks() {
  const auto can_start = [&] {
    return !unread_.empty() && blocks_started_ - blocks_taken_ < states_.size();
  };
  for (std::unique_lock lock(mutex_);;) {
    has_work_.wait(lock, [&] { return is_stopping_ || can_start(); });
    if (is_stopping_) return;
    const StoredRange part = pop_block(unread_, block_bytes_);
    const uint64_t number = blocks_started_++;
    if (can_start()) has_work_.notify_one();
    lock.unlock();
    const uint64_t skipped = part.offset % kSectorBytes;
    const ssize_t count = ::pread(direct_files_[part.shard].descriptor(), block(number).data(),
                                  round_up(skipped + part.bytes, kSectorBytes),
                                  static_cast<off_t>(part.offset - skipped));
    lock.lock();
    states_[number % states_.size()] = count >= static_cast<ssize_t>(skipped + part.bytes)
                                           ? BlockState::filled
                                           : BlockState::failed;
    if (number == blocks_taken_) has_block_.notify_one();
  }
}

bool DirectReader::take(const StoredRange& range, const Consumer& consume) {
  const auto is_wanted = [&](const StoredRange& other) {
    return other.shard == range.shard && other.offset == range.offset && other.bytes == range.bytes;
  };
  if (std::ranges::none_of(requested_, is_wanted)) return false;
  while (!is_wanted(requested_.front())) take_first(nullptr);
  take_first(&consume);
  files_[range.shard].read_at(0, {});  // Throws if the file has been modified.
  return true;
}

// If this throws, the current block stays in the ring, and a later `take` discards it.
void DirectReader::take_first(const Consumer* consume) {
  const StoredRange range = requested_.front();
  for (uint64_t done = 0; done < range.bytes; done += block_bytes_) {
    std::unique_lock lock(mutex_);
    BlockState& state = states_[blocks_taken_ % states_.size()];
    has_block_.wait(lock, [&] { return state != BlockState::pending; });
    lock.unlock();
    if (consume != nullptr) {
      const std::span<std::byte> bytes =
          block(blocks_taken_)
              .subspan(range.offset % kSectorBytes, std::min(range.bytes - done, block_bytes_));
      // An ordinary read either succeeds or names the cause.
      if (state == BlockState::failed) files_[range.shard].read_at(range.offset + done, bytes);
      (*consume)(done, bytes);
    }
    lock.lock();
    pop_block(requested_, block_bytes_);
    state = BlockState::pending;
    ++blocks_taken_;
    has_work_.notify_one();
  }
}

DiskSpeed time_disk(std::span<const File> files, std::span<const StoredRange> ranges,
                    uint64_t buffer_bytes) {
  for (const StoredRange& range : ranges) {
    ::posix_fadvise(files[range.shard].descriptor(), static_cast<off_t>(range.offset),
                    static_cast<off_t>(range.bytes), POSIX_FADV_DONTNEED);
  }
  DiskSpeed speed;
  speed.buffered = bytes_per_second(ranges.first(ranges.size() / 2), [&](auto some) {
    std::vector<std::byte> buffer(512 * kKiB);
    for (const StoredRange& range : some) files[range.shard].read_ahead(range.offset, range.bytes);
    for (boost::circular_buffer<StoredRange> left(some.begin(), some.end()); !left.empty();) {
      const StoredRange part = pop_block(left, buffer.size());
      files[part.shard].read_at(part.offset, std::span(buffer).first(part.bytes));
    }
  });
  try {
    DirectReader reader(files, buffer_bytes);
    speed.direct = bytes_per_second(ranges.subspan(ranges.size() / 2), [&](auto some) {
      for (const StoredRange& range : some) reader.request(range);
      for (const StoredRange& range : some) reader.take(range, [](uint64_t, auto) {});
    });
  } catch (const Error&) {
    speed.direct = 0;
  }
  return speed;
}

}  // namespace shardfit
