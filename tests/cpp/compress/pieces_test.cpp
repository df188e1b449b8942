// Tests how tensors are split into row blocks and shared among threads.
#include "compress/pieces.h"

#include <atomic>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

TEST(RowBlocks, CoverEachRowOnceAndStartOnMultiples) {
  const std::vector<Cut> cuts = {{}, {1000, 10 * kKiB, 32}, {}, {3, 5 * kMiB}, {7, 1, 128}};
  std::vector<std::atomic<int64_t>> rows_seen(cuts.size());
  Progress last;
  const Reporter reporter{.progress = [&](const Progress& progress) { last = progress; }};
  for_each_piece(cuts, 3, 1, "task", reporter, [&](size_t cut, Range rows, std::byte*) {
    EXPECT_EQ(rows.begin % cuts[cut].multiple, 0);
    EXPECT_LE(rows.size(), cuts[cut].piece_rows());
    rows_seen[cut] += rows.size();
  });
  for (size_t cut = 0; cut < cuts.size(); ++cut) EXPECT_EQ(rows_seen[cut], cuts[cut].rows);
  EXPECT_EQ(last.done, 10000 * kKiB + 15 * kMiB + 7);
  EXPECT_EQ(last.total, last.done);
}

TEST(RowBlocks, AReporterThatThrowsStopsAllThreads) {
  const std::vector<Cut> endless = {{int64_t{1} << 40, kMiB}};
  const Reporter reporter{.progress = [](const Progress&) { fail("cancelled"); }};
  EXPECT_EQ(test::error_of([&] {
              for_each_piece(endless, 3, 1, "task", reporter, [](size_t, Range, std::byte*) {});
            }),
            "cancelled");
}

}  // namespace
}  // namespace shardfit
