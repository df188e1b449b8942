// Reads offloaded weights ahead of their use with direct I/O, which bypasses the page cache.
#pragma once

#include <boost/circular_buffer.hpp>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/file.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

/// Keeps several reads in flight. Its threads fill a ring of blocks in the order of the requests.
/// When the weights do not fit in memory, the page cache only costs time: the kernel evicts each
/// page before its next use.
class DirectReader {
 public:
  /// Receives some bytes of a range, and their offset within that range.
  using Consumer = std::function<void(uint64_t offset, std::span<const std::byte> bytes)>;

  /// Uses about `buffer_bytes` of memory. `files` must outlive this object. Throws if a file system
  /// has no direct I/O.
  DirectReader(std::span<const File> files, uint64_t buffer_bytes);
  DirectReader(const DirectReader&) = delete;
  DirectReader& operator=(const DirectReader&) = delete;
  ~DirectReader();

  /// Queues a range to be read. Does nothing if the queue is full.
  void request(const StoredRange& range);
  /// Hands over a requested range, and discards all ranges that were requested before it. Returns
  /// false if the range is not in the queue.
  bool take(const StoredRange& range, const Consumer& consume);

 private:
  enum class BlockState { pending, filled, failed };

  void read_blocks();
  void take_first(const Consumer* consume);
  std::span<std::byte> block(uint64_t number);
  void stop();

  std::span<const File> files_;
  std::vector<File> direct_files_;
  uint64_t block_bytes_;
  uint64_t block_stride_;  // A block's first and last sectors may be only partly wanted.
  std::vector<BlockState> states_;
  std::unique_ptr<std::byte, void (*)(void*)> memory_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_block_;
  boost::circular_buffer<StoredRange> requested_;  // The bytes that are not yet taken.
  boost::circular_buffer<StoredRange> unread_;     // The bytes that no thread has started on.
  uint64_t blocks_started_ = 0;
  uint64_t blocks_taken_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

/// The bytes per second at which a disk delivers uncached data.
struct DiskSpeed {
  double buffered = 0;
  double direct = 0;  ///< 0 if the file system has no direct I/O.

  /// Under memory pressure, the page cache gives less than half of its speed in a short probe.
  bool prefers_direct() const { return 2 * direct > buffered; }
};

/// Reads half of `ranges` in each way. It drops those ranges from the page cache.
DiskSpeed time_disk(std::span<const File> files, std::span<const StoredRange> ranges,
                    uint64_t buffer_bytes);

}  // namespace shardfit
