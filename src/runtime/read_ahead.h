// Prefetches disk-offloaded weights into the page cache.
#pragma once

#include <sys/resource.h>

#include <span>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/limits.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

/// Keeps the disk busy while devices compute, by advising the OS of the next reads. The OS cannot
/// predict them, because weights are not stored in their order of use.
class ReadAhead {
 public:
  /// How many bytes to read ahead. This keeps a fast disk's queue full, yet uses little page cache
  /// even in a tight cgroup.
  static constexpr uint64_t kDistance = 16 * kMiB;

  ReadAhead() = default;
  /// `cycle` lists the reads that every forward call makes, in order. If `files` is empty, nothing
  /// is streamed.
  ReadAhead(std::span<const File> files, std::vector<StoredRange> cycle)
      : files_(files), cycle_(std::move(cycle)) {}

  /// Starts a forward call. Prefetching pauses if the previous call did not touch the disk. The
  /// weights are then already in the page cache, and the hints would add a tenth to the cost of
  /// reading them.
  void begin_call() {
    if (files_.empty()) return;
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    active_ = std::exchange(blocks_read_, usage.ru_inblock) != usage.ru_inblock;
  }
  /// Prefetches a range that is not part of the cycle.
  void advise(const StoredRange& range) const {
    if (active_) files_[range.shard].read_ahead(range.offset, range.bytes);
  }
  /// Reports that the read at `index` of the cycle is about to start.
  void begin_read(size_t index) {
    if (!active_) return;
    if (index != next_) {  // Some reads were skipped, or prefetching was paused.
      next_ = index;
      advised_reads_ = advised_bytes_ = 0;
    }
    for (; advised_bytes_ < kDistance && advised_reads_ < cycle_.size(); ++advised_reads_) {
      const StoredRange& range = cycle_[(next_ + advised_reads_) % cycle_.size()];
      advise(range);
      advised_bytes_ += range.bytes;
    }
    advised_bytes_ -= cycle_[index].bytes;
    --advised_reads_;
    next_ = (index + 1) % cycle_.size();
  }

 private:
  std::span<const File> files_;
  std::vector<StoredRange> cycle_;
  int64_t blocks_read_ = -1;
  bool active_ = true;
  // `advised_reads_` reads have been prefetched, starting at index `next_` of the cycle.
  size_t next_ = 0;
  size_t advised_reads_ = 0;
  uint64_t advised_bytes_ = 0;
};

}  // namespace shardfit
