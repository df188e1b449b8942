#include "runtime/read_ahead.h"

#include <sys/resource.h>

#include "plan/placement.h"
#include "runtime/direct_reader.h"

namespace shardfit {

// 16 MiB keep a fast disk's queue full, yet use little page cache even in a tight cgroup.
uint64_t ReadAhead::distance() const {
  return is_direct() ? kMaxDirectReadBytes : 16 * kMiB;
}

void ReadAhead::begin_call() {
  if (source_.files.empty() || is_direct()) return;
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  active_ = std::exchange(blocks_read_, usage.ru_inblock) != usage.ru_inblock;
}

void ReadAhead::advise(const StoredRange& range, DirectReader* reader) const {
  if (reader != nullptr) return reader->request(range);
  if (active_) source_.files[range.shard].read_ahead(range.offset, range.bytes);
}

void ReadAhead::begin_read(size_t index) {
  constexpr size_t kMaxAdvisedReads = 512;
  if (!active_) return;
  if (index != next_) {  // Some reads were skipped, or prefetching was paused.
    next_ = index;
    advised_reads_ = advised_bytes_ = 0;
  }
  const size_t most = std::min(cycle_.size(), kMaxAdvisedReads);
  for (; advised_bytes_ < distance() + cycle_[index].bytes && advised_reads_ < most;
       ++advised_reads_) {
    const StoredRange& range = cycle_[(next_ + advised_reads_) % cycle_.size()];
    advise(range, source_.cycle_reader);
    advised_bytes_ += range.bytes;
  }
  advised_bytes_ -= cycle_[index].bytes;
  --advised_reads_;
  next_ = (index + 1) % cycle_.size();
}

}  // namespace shardfit
