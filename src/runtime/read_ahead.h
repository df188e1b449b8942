// Starts the reads of disk-offloaded weights before the weights are needed.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/limits.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

class DirectReader;

/// Keeps the disk busy while devices compute, by announcing the next reads to a `DirectReader` or
/// to the OS. The OS cannot predict them, because weights are not stored in their order of use.
class ReadAhead {
 public:
  /// Where the reads are announced. Without readers, they go to the OS.
  struct Source {
    std::span<const File> files;
    DirectReader* cycle_reader = nullptr;
    DirectReader* expert_reader = nullptr;
  };

  ReadAhead() = default;
  /// `cycle` lists the reads that every forward call makes, in order.
  explicit ReadAhead(std::vector<StoredRange> cycle) : cycle_(std::move(cycle)) {}
  /// Nothing is read ahead until this is called.
  void start(const Source& source) { source_ = source; }

  /// Returns how many bytes to read ahead.
  uint64_t distance() const;
  /// Starts a forward call. Hints to the OS pause if the previous call did not touch the disk. The
  /// weights are then already in the page cache, and the hints would add a tenth to the cost of
  /// reading them.
  void begin_call();
  /// Announces a read of an expert, which is not part of the cycle.
  void advise(const StoredRange& range) const { advise(range, source_.expert_reader); }
  /// Reports that the read at `index` of the cycle is about to start.
  void begin_read(size_t index);

 private:
  bool is_direct() const {
    return source_.cycle_reader != nullptr || source_.expert_reader != nullptr;
  }
  void advise(const StoredRange& range, DirectReader* reader) const;

  Source source_;
  std::vector<StoredRange> cycle_;
  int64_t blocks_read_ = -1;
  bool active_ = true;
  // `advised_reads_` reads have been announced, starting at index `next_` of the cycle.
  size_t next_ = 0;
  size_t advised_reads_ = 0;
  uint64_t advised_bytes_ = 0;
};

}  // namespace shardfit
