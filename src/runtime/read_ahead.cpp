#include "runtime/read_ahead.h"

#include <sys/resource.h>

#include <utility>

namespace shardfit {

ReadAhead::ReadAhead(std::span<const File> files, std::vector<StoredRange> cycle)
    : files_(files), cycle_(std::move(cycle)) {}

void ReadAhead::begin_call() {
  if (files_.empty()) return;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  active_ = std::exchange(blocks_read_, usage.ru_inblock) != usage.ru_inblock;
}

void ReadAhead::advise(const StoredRange& range) const {
  if (active_) files_[range.shard].read_ahead(range.offset, range.bytes);
}

void ReadAhead::begin_read(size_t index) {
  if (!active_) return;
  if (index != next_) {  // Some reads were skipped, or the advice was paused.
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

}  // namespace shardfit
