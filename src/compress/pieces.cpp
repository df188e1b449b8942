#include "compress/pieces.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "base/limits.h"
#include "base/thread_pool.h"

namespace shardfit {

int64_t Cut::piece_rows() const {
  const auto wanted = static_cast<int64_t>(kMiB / std::max<uint64_t>(row_bytes, 1));
  return std::min(rows, std::max(multiple, wanted / multiple * multiple));
}

void for_each_piece(std::span<const Cut> cuts, int threads, uint64_t scratch_bytes,
                    std::string_view task, const Reporter& reporter, const PieceJob& job) {
  uint64_t total = 0;
  for (const Cut& cut : cuts) total += cut.rows * cut.row_bytes;
  if (total == 0) return;

  std::mutex mutex;
  size_t next_cut = 0;
  int64_t next_row = 0;
  uint64_t taken = 0;
  const auto work = [&](bool reports) {
    const auto scratch = std::make_unique_for_overwrite<std::byte[]>(scratch_bytes);
    for (;;) {
      std::unique_lock lock(mutex);
      for (; next_cut < cuts.size() && next_row == cuts[next_cut].rows; ++next_cut) next_row = 0;
      if (next_cut == cuts.size()) return;
      const size_t cut = next_cut;
      const Range rows{next_row, std::min(next_row + cuts[cut].piece_rows(), cuts[cut].rows)};
      const Progress progress{task, taken, total};
      next_row = rows.end;
      taken += rows.size() * cuts[cut].row_bytes;
      lock.unlock();
      if (reports) reporter.progress(progress);
      job(cut, rows, scratch.get());
    }
  };
  ThreadPool(threads).run([&](const ThreadPool::Worker& worker) {
    try {
      work(worker.index() == 0);
    } catch (...) {
      const std::lock_guard lock(mutex);
      next_cut = cuts.size();
      throw;
    }
  });
  reporter.progress({task, total, total});
}

}  // namespace shardfit
