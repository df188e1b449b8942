#include "checkpoint/row_blocks.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "base/limits.h"
#include "base/thread_pool.h"

namespace shardfit {

int64_t RowPartition::rows_per_block() const {
  const auto wanted = static_cast<int64_t>(kMiB / std::max<uint64_t>(row_bytes, 1));
  return std::min(rows, std::max(alignment, wanted / alignment * alignment));
}

void for_each_row_block(std::span<const RowPartition> partitions, int threads,
                        uint64_t scratch_bytes, std::string_view task, const Reporter& reporter,
                        const RowBlockJob& job) {
  uint64_t total = 0;
  for (const RowPartition& partition : partitions) total += partition.rows * partition.row_bytes;
  if (total == 0) return;

  std::mutex mutex;
  size_t next_partition = 0;
  int64_t next_row = 0;
  uint64_t started_bytes = 0;
  const auto work = [&](bool reports) {
    const auto scratch = std::make_unique_for_overwrite<std::byte[]>(scratch_bytes);
    for (;;) {
      std::unique_lock lock(mutex);
      for (; next_partition < partitions.size() && next_row == partitions[next_partition].rows;
           ++next_partition)
        next_row = 0;
      if (next_partition == partitions.size()) return;
      const size_t partition = next_partition;
      const Range rows{next_row, std::min(next_row + partitions[partition].rows_per_block(),
                                          partitions[partition].rows)};
      const Progress progress{task, started_bytes, total};
      next_row = rows.end;
      started_bytes += rows.size() * partitions[partition].row_bytes;
      lock.unlock();
      if (reports) reporter.progress(progress);
      job(partition, rows, scratch.get());
    }
  };
  ThreadPool(threads).run([&](const ThreadPool::Worker& worker) {
    try {
      work(worker.index() == 0);
    } catch (...) {
      const std::lock_guard lock(mutex);
      next_partition = partitions.size();
      throw;
    }
  });
  reporter.progress({task, total, total});
}

}  // namespace shardfit
