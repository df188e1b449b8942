#include "device/host_device.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"
#include "device/host_call.h"
#include "shardfit/size.h"

namespace shardfit {

HostDevice::~HostDevice() {
  for (const std::span<std::byte> mapping : mappings_) ::munmap(mapping.data(), mapping.size());
}

std::span<std::byte> HostDevice::map(uint64_t bytes, uint64_t dense_bytes) {
  const uint64_t padded = bytes + kHugePage;
  void* mapped = ::mmap(nullptr, padded, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    fail<IoError>("the system refused {} of memory; lower --max-memory", format_size(bytes));
  }
  mappings_.emplace_back(static_cast<std::byte*>(mapped), padded);

  // Huge pages make loading several times faster. Only the dense part gets them, because elsewhere
  // a huge page would commit far more memory than was touched.
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  std::byte* start = mappings_.back().data() + (round_up(address, kHugePage) - address);
  ::madvise(mapped, padded, MADV_NOHUGEPAGE);
  ::madvise(start, dense_bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {start, bytes};
}

void HostDevice::copy_sync(Device& source, const Region& from, const Region& to) {
  if (dynamic_cast<HostDevice*>(&source.backend()) != nullptr) {
    std::memcpy(host_address(to), host_address(from), from.bytes);
    return;
  }
  source.download(from, host_bytes(to));
  source.record(Queue::compute).wait();
}

void parallel_read(ThreadPool& pool, const File& file, uint64_t offset, std::span<std::byte> to) {
  if (to.size() < 64 * kKiB) return file.read_at(offset, to);
  pool.run([&](const ThreadPool::Worker& worker) {
    const Range part = worker.share(std::ssize(to), 4 * kKiB);
    file.read_at(offset + part.begin, to.subspan(part.begin, part.size()));
  });
}

}  // namespace shardfit
