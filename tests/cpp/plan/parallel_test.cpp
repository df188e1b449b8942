// Tests tensor-parallel and pipeline-parallel plans, and the resources that each rank gets.

#include <gmock/gmock.h>

#include <random>

#include "base/strings.h"
#include "plan/parallel/rank_resources.h"
#include "planning.h"
#include "shardfit/size.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;

// Llama 3 8B's widths.
const TinyShape kLarge{.hidden = 4096,
                       .ffn = 14336,
                       .layers = 8,
                       .heads = 32,
                       .kv_heads = 8,
                       .vocabulary = 32000,
                       .zeros = true};

uint64_t max_rank_weights(const Plan& plan) {
  return std::ranges::max(plan.devices, {}, &DevicePlan::weights_bytes).weights_bytes;
}

TEST(Parallel, NoRankHoldsATenthMoreThanItsShare) {
  TinyShape with_experts = kLarge;
  with_experts.experts = 4;
  for (const TinyShape& shape : {kLarge, with_experts}) {
    const Graph model = TinyModel(shape).fused();
    for (const char* scheme : {"", "W4A16", "FP8_BLOCK", "MXFP4A16"}) {
      const auto whole =
          static_cast<double>(max_rank_weights(plan_of(model, {.quantize = scheme})));
      for (const int ranks : {2, 3, 4, 5, 6, 7, 8, 12, 16}) {
        const Plan plan = plan_of(model, {.quantize = scheme, .tp = ranks});
        EXPECT_LE(static_cast<double>(max_rank_weights(plan)), 1.1 * whole / ranks)
            << scheme << ranks;
      }
    }
  }
}

TEST(Parallel, SharesFollowBudgetsUnlessTheyAreAlike) {
  const Graph model = TinyModel(kLarge).fused();
  const auto heads = [&](uint64_t first, uint64_t second) {
    return plan_of(model, {.max_memory = {{"0", first}, {"1", second}}, .tp = 2})
        .ranks[0]
        .query_heads;
  };
  EXPECT_EQ(heads(24 * kGiB, 23 * kGiB), (IndexRange{0, 16}));
  EXPECT_EQ(heads(24 * kGiB, 8 * kGiB), (IndexRange{0, 24}));
}

TEST(Parallel, FitsUnequalBudgetsThatHaveLittleToSpare) {
  const Graph model = TinyModel(kLarge).fused();
  const uint64_t tenth = max_rank_weights(plan_of(model, {})) * 108 / 1000;
  const PlacementOptions options{
      .max_memory = {{"cpu:0", 5 * tenth}, {"cpu:1", 2 * tenth}, {"cpu:2", 3 * tenth}},
      .offload = false,
      .context = 256,
      .tp = 3};
  EXPECT_TRUE(plan_of(model, options).fits);
}

TEST(Parallel, StagesTakeLayersByTheirBudgets) {
  const Graph model = TinyModel(kLarge).fused();
  const Plan plan =
      plan_of(model, {.max_memory = {{"cpu:0", 7 * kGiB}, {"cpu:1", 3 * kGiB}}, .pp = 2});
  EXPECT_EQ(plan.ranks[0].layers, (IndexRange{0, 6}));
  EXPECT_EQ(plan.ranks[1].layers, (IndexRange{6, 8}));
  EXPECT_EQ(plan.offloaded_bytes, 0);
}

TEST(Parallel, AnyPlanKeepsItsBudgetsAndIsReadBackAndEachSuggestedBudgetFits) {
  std::mt19937 random(7);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  int refused = 0;
  for (int round = 0; round < 60; ++round) {
    const Graph model = TinyModel({.layers = 1 + up_to(3),
                                   .tied = round % 2 == 0,
                                   .zeros = true,
                                   .experts = round % 3 * 2})
                            .fused();
    PlacementOptions options{
        .offload = round % 4 > 0, .context = 32, .tp = 1 + up_to(3), .pp = up_to(2)};
    for (int rank = 0; rank < *options.tp * options.pp; ++rank) {
      options.max_memory["cpu:" + std::to_string(rank)] = up_to(300) * kKiB;
    }
    const Plan plan = plan_of(model, options);
    EXPECT_EQ(
        recount_plan(Plan::from_json(plan.to_json()), std::make_shared<Graph>(model), 16 * kMiB)
            .report.to_json(),
        plan.to_json());
    EXPECT_EQ(plan.fits, std::ranges::all_of(plan.devices, [](const DevicePlan& device) {
                return device.total_bytes() <= device.budget_bytes;
              }));
    if (plan.fits) continue;
    ++refused;
    ASSERT_THAT(plan.suggestions.back().flags, ElementsAre("--max-memory", testing::_));
    for (const std::string_view entry : split(plan.suggestions.back().flags[1], ',')) {
      options.max_memory[std::string(split(entry, '=')[0])] = parse_size(split(entry, '=')[1]);
    }
    EXPECT_TRUE(plan_of(model, options).fits);
  }
  EXPECT_THAT(refused, testing::AllOf(testing::Gt(5), testing::Lt(55)));
}

Machine with_gpus(int count) {
  return {{64 * kGiB, "the host"},
          16,
          {},
          [](int /*index*/) { return GpuMemory{10 * kGiB + 512 * kMiB}; },
          [count] { return count; }};
}

TEST(RankResourcesTest, ProcessesOnAHostDivideItsDefaultsButNotWhatIsGiven) {
  const LocalRanks third{{2, 4}, {2, 4}, 4};
  const RankResources alone = process_rank_resources({}, with_gpus(0), 0, {});
  const RankResources shared = process_rank_resources({}, with_gpus(3), 0, third);
  EXPECT_EQ(shared.device.name.text(), "cpu:2");
  EXPECT_EQ(shared.device.bytes, alone.device.bytes / 4);
  EXPECT_EQ(shared.threads, 4);

  const RankResources given =
      process_rank_resources({.max_memory = {{"cpu", kGiB}}, .threads = 7}, with_gpus(4), 0, third);
  EXPECT_EQ(given.device.bytes, kGiB);
  EXPECT_EQ(given.threads, 7);

  const RankResources own_gpu = process_rank_resources({}, with_gpus(4), 0, third);
  EXPECT_EQ(own_gpu.device.name.text(), "cuda:2");
  EXPECT_EQ(own_gpu.device.bytes, 10 * kGiB);
  const RankResources half_a_gpu =
      process_rank_resources({.devices = {"3", "5"}}, with_gpus(8), 0, third);
  EXPECT_EQ(half_a_gpu.device.name.text(), "cuda:3");
  EXPECT_LE(half_a_gpu.device.bytes, 5 * kGiB);
}

}  // namespace
}  // namespace shardfit::test
