// Tests the thread pool and the core counts.
#include "base/thread_pool.h"

#include <sched.h>

#include <chrono>
#include <numeric>
#include <set>

#include "base/topology.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::Each;
using Worker = ThreadPool::Worker;

class ThreadPoolTest : public testing::TestWithParam<int> {
 protected:
  ThreadPool pool{GetParam()};
};

TEST_P(ThreadPoolTest, EachWorkerIsAThreadOfItsOwnAndTheCallerIsTheFirst) {
  std::vector<std::thread::id> ids(pool.size());
  pool.run([&](const Worker& worker) { ids[worker.index()] = std::this_thread::get_id(); });
  EXPECT_EQ(ids[0], std::this_thread::get_id());
  EXPECT_EQ(std::ssize(std::set(ids.begin(), ids.end())), GetParam());
}

TEST_P(ThreadPoolTest, ABarrierShowsEveryWorkerTheOthersWrites) {
  std::vector<int> rounds(pool.size());
  std::vector<int> stale_reads(pool.size());
  pool.run([&](const Worker& worker) {
    for (int round = 1; round <= 50; ++round) {
      rounds[worker.index()] = round;
      worker.barrier();
      for (const int seen : rounds) stale_reads[worker.index()] += seen == round ? 0 : 1;
      worker.barrier();
    }
  });
  EXPECT_THAT(rounds, Each(50));
  EXPECT_THAT(stale_reads, Each(0));
}

TEST_P(ThreadPoolTest, SharesCoverTheRangeEvenlyInWholeSteps) {
  std::vector<Range> shares(pool.size());
  for (const int64_t total : {0L, 1L, 17L, 1000L, (1L << 40) + 3}) {
    for (const int64_t step : {1, 3, 16}) {
      pool.run([&](const Worker& worker) { shares[worker.index()] = worker.share(total, step); });
      int64_t covered = 0;
      for (const Range share : shares) {
        EXPECT_EQ(share.begin, covered);
        EXPECT_TRUE(share.end % step == 0 || share.end == total);
        EXPECT_GE(share.size(), 0);
        EXPECT_LE(share.size(), round_up(ceil_div(total, pool.size()), step));
        covered = share.end;
      }
      EXPECT_EQ(covered, total);
    }
  }
}

TEST_P(ThreadPoolTest, AnErrorReachesTheCallerOnceAllHaveEnded) {
  std::vector<int> runs(pool.size());
  const auto throwing_from = [&](int first) {
    pool.run([&](const Worker& worker) {
      ++runs[worker.index()];
      if (worker.index() >= first) throw IoError("lost");
    });
  };
  EXPECT_EQ(error_of<IoError>([&] { throwing_from(0); }), "lost");
  EXPECT_EQ(error_of<IoError>([&] { throwing_from(pool.size() - 1); }), "lost");
  throwing_from(pool.size());
  EXPECT_THAT(runs, Each(3));
}

TEST_P(ThreadPoolTest, WorkersWakeFromSleep) {
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(30)); };
  std::vector<int> runs(pool.size());
  for (int round = 0; round < 3; ++round) {
    pause();
    pool.run([&](const Worker& worker) {
      if (worker.index() == round) pause();
      ++runs[worker.index()];
    });
  }
  EXPECT_THAT(runs, Each(3));
}

INSTANTIATE_TEST_SUITE_P(Threads, ThreadPoolTest, testing::Values(1, 2, 3));
INSTANTIATE_TEST_SUITE_P(MoreThreadsThanCores, ThreadPoolTest,
                         testing::Values(static_cast<int>(std::thread::hardware_concurrency()) +
                                         5));

TEST(ThreadPool, EveryNewThreadStartsEvenIfNoJobComes) {
  std::atomic<int> started = 0;
  for (int round = 0; round < 10; ++round) const ThreadPool pool(4, [&] { ++started; });
  EXPECT_EQ(started, 30);
}

TEST(Topology, UsableCoresLieOnTheNodesAndWithinTheAffinity) {
  cpu_set_t allowed;
  ASSERT_EQ(::sched_getaffinity(0, sizeof allowed, &allowed), 0);
  const std::vector<int> nodes = numa_node_cores();
  EXPECT_GE(usable_cores(), 1);
  EXPECT_LE(usable_cores(), CPU_COUNT(&allowed));
  EXPECT_LE(usable_cores(), std::reduce(nodes.begin(), nodes.end()));
}

}  // namespace
}  // namespace shardfit::test
