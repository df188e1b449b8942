#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/file.h"
#include "base/limits.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

/// Keeps the disk busy while devices compute, by telling the kernel what will be streamed next. The
/// file's order is not the order of use, so the kernel cannot guess it.
class ReadAhead {
 public:
  /// Enough to keep a fast disk's queue full, and little for a tight cgroup to hold as page cache.
  static constexpr uint64_t kDistance = 16 * kMiB;

  ReadAhead() = default;
  /// `cycle` lists the reads that every forward call makes. Without files, nothing is streamed.
  ReadAhead(std::span<const File> files, std::vector<StoredRange> cycle);

  /// Advice costs a tenth of a read from the page cache, so it pauses while the disk is not needed.
  void begin_call();
  /// For a read outside the cycle.
  void advise(const StoredRange& range) const;
  /// Says that the read at `index` of the cycle is about to start.
  void reach(size_t index);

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
