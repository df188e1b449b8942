// Tests how tensors are split into row blocks and shared among threads.
#include "checkpoint/row_blocks.h"

#include <atomic>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

TEST(RowBlocks, CoverEachRowOnceAndStartOnMultiples) {
  const std::vector<RowPartition> partitions = {
      {}, {1000, 10 * kKiB, 32}, {}, {3, 5 * kMiB}, {7, 1, 128}};
  std::vector<std::atomic<int64_t>> rows_seen(partitions.size());
  Progress last;
  const Reporter reporter{.progress = [&](const Progress& progress) { last = progress; }};
  for_each_row_block(partitions, 3, 1, "task", reporter,
                     [&](size_t partition, Range rows, std::byte*) {
                       EXPECT_EQ(rows.begin % partitions[partition].alignment, 0);
                       EXPECT_LE(rows.size(), partitions[partition].rows_per_block());
                       rows_seen[partition] += rows.size();
                     });
  for (size_t partition = 0; partition < partitions.size(); ++partition)
    EXPECT_EQ(rows_seen[partition], partitions[partition].rows);
  EXPECT_EQ(last.done, 10000 * kKiB + 15 * kMiB + 7);
  EXPECT_EQ(last.total, last.done);
}

TEST(RowBlocks, AReporterThatThrowsStopsAllThreads) {
  const std::vector<RowPartition> endless = {{int64_t{1} << 40, kMiB}};
  const Reporter reporter{.progress = [](const Progress&) { fail("cancelled"); }};
  EXPECT_EQ(test::error_of([&] {
              for_each_row_block(endless, 3, 1, "task", reporter, [](size_t, Range, std::byte*) {});
            }),
            "cancelled");
}

}  // namespace
}  // namespace shardfit
