// Prefetches weights that are streamed from disk into the page cache.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/file.h"
#include "base/limits.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

/// Keeps the disk busy while devices compute, by advising the OS of the next reads. The OS cannot
/// predict them, because weights are not stored in their order of use.
class ReadAhead {
 public:
  /// How many bytes to read ahead. This keeps a fast disk's queue full, and is little page cache
  /// even for a tight cgroup.
  static constexpr uint64_t kDistance = 16 * kMiB;

  ReadAhead() = default;
  /// `cycle` lists the reads that every forward call makes, in order. If `files` is empty, nothing
  /// is streamed.
  ReadAhead(std::span<const File> files, std::vector<StoredRange> cycle);

  /// Starts a forward call. Advice costs a tenth of a read from the page cache, so it pauses if the
  /// previous call did not touch the disk.
  void begin_call();
  /// Prefetches a range that is not part of the cycle.
  void advise(const StoredRange& range) const;
  /// Reports that the read at `index` of the cycle is about to start.
  void begin_read(size_t index);

 private:
  std::span<const File> files_;
  std::vector<StoredRange> cycle_;
  int64_t blocks_read_ = -1;
  bool active_ = true;
  // The advice so far covers `advised_reads_` reads from `next_` on.
  size_t next_ = 0;
  size_t advised_reads_ = 0;
  uint64_t advised_bytes_ = 0;
};

}  // namespace shardfit
