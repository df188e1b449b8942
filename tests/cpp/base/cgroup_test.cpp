// Tests the reading of memory and CPU limits from fake cgroup v1 and v2 trees.
#include "base/cgroup.h"

#include <fmt/core.h>

#include "base/limits.h"
#include "support/scratch.h"

namespace shardfit::test {
namespace {

using testing::HasSubstr;

enum class Version { v1, v2 };

// A host of 64 GiB, on which this process is in the cgroup /job/step.
class CgroupTest : public testing::TestWithParam<Version> {
 protected:
  CgroupTest() {
    root_.write("proc/meminfo",
                "MemTotal:       67108864 kB\nMemFree:         1048576 kB\n"
                "MemAvailable:   62914560 kB\n");
    join("/job/step", "/");
  }

  static bool v1() { return GetParam() == Version::v1; }

  // `mounted` is the cgroup that shows at the mount point.
  void join(std::string_view group, std::string_view mounted) const {
    root_.write("proc/self/cgroup",
                v1() ? fmt::format("5:cpuset:/\n4:memory:{0}\n3:cpu,cpuacct:{0}\n0::/\n", group)
                     : fmt::format("0::{}\n", group));
    root_.write(
        "proc/self/mountinfo",
        v1() ? fmt::format("29 1 0:25 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
                           "30 1 0:26 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
                           "31 1 0:27 {0} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n",
                           mounted)
             : fmt::format("22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
                           "30 22 0:26 {} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
                           mounted));
  }

  void limit_memory(std::string_view group, std::optional<uint64_t> limit, uint64_t used,
                    uint64_t cached = 0) const {
    const std::string folder =
        fmt::format("sys/fs/cgroup{}{}/memory.", v1() ? "/memory" : "", group);
    const char* unlimited = v1() ? "9223372036854771712" : "max";
    root_.write(folder + (v1() ? "limit_in_bytes" : "max"),
                (limit ? std::to_string(*limit) : unlimited) + "\n");
    root_.write(folder + (v1() ? "usage_in_bytes" : "current"), fmt::format("{}\n", used));
    // `file` and `cache` also count shared memory, which cannot be dropped.
    root_.write(folder + "stat", v1()
                                     ? fmt::format("cache {}\ninactive_file 0\nactive_file 0\n"
                                                   "total_inactive_file {}\ntotal_active_file {}\n",
                                                   used, cached / 4, cached / 4 * 3)
                                     : fmt::format("file {}\ninactive_file {}\nactive_file {}\n",
                                                   used, cached / 4, cached / 4 * 3));
  }

  void throttle(std::string_view group, const std::string& limit) const {
    root_.write(fmt::format("sys/fs/cgroup{}/memory.high", group), limit + "\n");
  }

  void limit_cpu(std::string_view group, std::optional<int> percent) const {
    const std::string quota = percent ? std::to_string(*percent * 1000) : v1() ? "-1" : "max";
    if (v1()) {
      root_.write(fmt::format("sys/fs/cgroup/cpu{}/cpu.cfs_quota_us", group), quota + "\n");
      root_.write(fmt::format("sys/fs/cgroup/cpu{}/cpu.cfs_period_us", group), "100000\n");
    } else {
      root_.write(fmt::format("sys/fs/cgroup{}/cpu.max", group), quota + " 100000\n");
    }
  }

  AvailableMemory memory() const { return available_memory(root_.path()); }
  std::optional<int> cores() const { return cpu_quota(root_.path()); }

 private:
  ScratchFolder root_;
};

TEST_P(CgroupTest, TheRoomUnderALimitIsTheBudgetAndItsSourceIsShown) {
  limit_memory("/job/step", kGiB, 256 * kMiB);
  EXPECT_EQ(memory().bytes, 768 * kMiB);
  EXPECT_EQ(memory().source, fmt::format("cgroup {} of 1.0 GiB, 256.0 MiB in use",
                                         v1() ? "memory.limit_in_bytes" : "memory.max"));
}

TEST_P(CgroupTest, TheHostDecidesUnderNoLimitOrALooseOne) {
  limit_memory("/job", std::nullopt, kGiB);
  limit_memory("/job/step", 128 * kGiB, kGiB);
  limit_memory("/neighbour", kMiB, 0);
  EXPECT_EQ(memory().bytes, 60 * kGiB);
  EXPECT_EQ(memory().source, "available host memory");
}

TEST_P(CgroupTest, TheAncestorWithTheLeastRoomDecides) {
  limit_memory("/job", 4 * kGiB, 4 * kGiB - 100 * kMiB);
  limit_memory("/job/step", kGiB, 0);
  EXPECT_EQ(memory().bytes, 100 * kMiB);
}

TEST_P(CgroupTest, TheLimitThatThrottlesCountsToo) {
  if (v1()) GTEST_SKIP() << "only cgroup v2 has memory.high";
  limit_memory("/job/step", 4 * kGiB, 256 * kMiB);
  throttle("/job/step", "max");
  EXPECT_EQ(memory().bytes, 4 * kGiB - 256 * kMiB);
  throttle("/job/step", std::to_string(kGiB));
  EXPECT_EQ(memory().bytes, 768 * kMiB);
  EXPECT_EQ(memory().source, "cgroup memory.high of 1.0 GiB, 256.0 MiB in use");
}

TEST_P(CgroupTest, PageCacheCountsAsFree) {
  limit_memory("/job/step", kGiB, kGiB, 768 * kMiB);
  EXPECT_EQ(memory().bytes, 768 * kMiB);
}

TEST_P(CgroupTest, CountersThatDisagreeNeverWrapAround) {
  limit_memory("/job/step", kGiB, 2 * kGiB);
  EXPECT_EQ(memory().bytes, 0);
  limit_memory("/job/step", kGiB, kMiB, 4 * kMiB);
  EXPECT_EQ(memory().bytes, kGiB);
}

TEST_P(CgroupTest, AContainerFindsItsLimitAtTheMountPoint) {
  limit_memory("", kGiB, 256 * kMiB);
  for (const char* group : {"/", "/docker/0123"}) {
    join(group, group);
    EXPECT_EQ(memory().bytes, 768 * kMiB) << group;
  }
}

TEST_P(CgroupTest, AGroupsNameMayHoldColons) {
  join("/pod.slice:cri:0123", "/");
  limit_memory("/pod.slice:cri:0123", kGiB, 0);
  EXPECT_EQ(memory().bytes, kGiB);
}

TEST_P(CgroupTest, TheTightestCpuQuotaGivesWholeCores) {
  limit_cpu("/job/step", std::nullopt);
  EXPECT_EQ(cores(), std::nullopt);
  limit_cpu("/job", 250);
  EXPECT_EQ(cores(), 2);
  limit_cpu("/job/step", 800);
  EXPECT_EQ(cores(), 2);
  limit_cpu("/job/step", 50);
  EXPECT_EQ(cores(), 1);
}

INSTANTIATE_TEST_SUITE_P(Versions, CgroupTest, testing::Values(Version::v1, Version::v2));

TEST(Cgroup, AHostWithoutCgroupsNeedsOnlyMeminfo) {
  const ScratchFolder root;
  EXPECT_THAT(error_of<IoError>([&] { available_memory(root.path()); }), HasSubstr("--max-memory"));
  root.write("proc/meminfo", "MemAvailable: 1024 kB\n");
  EXPECT_EQ(available_memory(root.path()).bytes, kMiB);
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
}

}  // namespace
}  // namespace shardfit::test
