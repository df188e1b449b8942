// Tests `plan_graphs`, which divides the budgets among graphs that are loaded at the same time.

#include <random>

#include "planning.h"

namespace shardfit::test {
namespace {

class SharedBudgets : public testing::Test {
 protected:
  std::vector<ExecutionPlan> plan(const PlacementOptions& options) const {
    const Workload workload{.context = 128, .scoring = true};
    const std::vector<PlanRequest> requests = {{first, options, workload},
                                               {second, options, workload}};
    return plan_graphs(requests, {{64 * kGiB, "the host"}, 2}, {});
  }
  static std::shared_ptr<const Graph> graph_of(TinyShape shape) {
    shape.zeros = true;
    return std::make_shared<Graph>(TinyModel(shape).fused());
  }

  std::shared_ptr<const Graph> first = graph_of({});
  std::shared_ptr<const Graph> second = graph_of({.layers = 8});
};

TEST_F(SharedBudgets, RanksMayDivideAHostThatDevicesNames) {
  for (const ExecutionPlan& each : plan({.devices = {"cpu"}, .tp = 2})) {
    EXPECT_TRUE(each.report.fits);
    EXPECT_EQ(each.report.ranks.size(), 2);
  }
}

TEST_F(SharedBudgets, ARankWithTooLittleMemoryIsAShortfall) {
  const Plan found = plan({.max_memory = {{"cpu:0", kGiB}, {"cpu:1", 1000}}, .tp = 2})[0].report;
  EXPECT_FALSE(found.fits);
  EXPECT_GT(found.shortfall_bytes, 0);
}

TEST_F(SharedBudgets, EachGraphKeepsMemoryToRecoverInOnADeviceThatItDoesNotUse) {
  for (const ExecutionPlan& each : plan({.max_memory = {{"0", kGiB}, {"cpu", kGiB}}})) {
    EXPECT_EQ(each.report.devices.at(1).total_bytes(), 0);
    EXPECT_GE(each.report.devices.at(1).budget_bytes, kGiB / 2);
  }
}

TEST_F(SharedBudgets, TpAutoMayGiveTheGraphsDifferentDevices) {
  second = graph_of({.hidden = 4096, .ffn = 14336, .heads = 32, .kv_heads = 8});
  const std::vector<ExecutionPlan> plans =
      plan({.max_memory = {{"0", 8 * kGiB}, {"1", 8 * kGiB}, {"cpu", kGiB}}, .tp = std::nullopt});
  ASSERT_EQ(plans[0].report.devices.size(), 3);
  ASSERT_EQ(plans[1].report.devices.size(), 2);
  EXPECT_TRUE(plans[0].report.fits && plans[1].report.fits);
  EXPECT_EQ(plans[0].report.devices[2].budget_bytes, kGiB);
}

TEST_F(SharedBudgets, ThePlansKeepToTheBudgetsOrSayWhatIsMissing) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    PlacementOptions options{.offload = trial % 2 == 0};
    for (const char* name : {trial % 4 < 2 ? "cpu:0" : "cuda:0", "cpu:1"})
      options.max_memory[name] = 1 + random() % (options.offload ? 400'000 : 2'000'000);
    SCOPED_TRACE(testing::PrintToString(options.max_memory));
    const std::vector<ExecutionPlan> plans = plan(options);
    EXPECT_EQ(plans[0].report.fits, plans[0].report.shortfall_bytes == 0);
    if (!plans[0].report.fits) continue;
    std::map<std::string, uint64_t> budgets;
    for (const ExecutionPlan& each : plans) {
      for (const DevicePlan& device : each.report.devices) {
        EXPECT_LE(device.total_bytes(), device.budget_bytes);
        budgets[device.name] += device.budget_bytes;
      }
    }
    EXPECT_EQ(budgets, options.max_memory);
  }
}

}  // namespace
}  // namespace shardfit::test
