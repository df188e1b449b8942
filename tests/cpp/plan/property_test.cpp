// Tests properties of the planner on random models and budgets.

#include <random>

#include "base/strings.h"
#include "plan/memory/lifetimes.h"
#include "plan/placement.h"
#include "planning.h"
#include "shardfit/size.h"

namespace shardfit::test {
namespace {

// Tries every assignment of units to devices, at the smallest chunk.
bool any_fit_in_memory(const Graph& model, const Plan& plan) {
  Placement placement = placement_of(plan, model);
  placement.config.chunk_tokens = placement.config.logit_rows = 1;
  const MemoryProfile profile(model, placement.config);
  const auto devices = static_cast<int>(placement.devices.size());
  std::ranges::fill(placement.units, UnitPlacement{0});
  while (true) {
    const std::vector<ArenaLayout> layouts = placement.arena_layouts(profile);
    bool fits = !model.tied() || placement.units.front().device == placement.units.back().device;
    for (int i = 0; i < devices; ++i) fits &= layouts[i].total() <= placement.devices[i].bytes;
    if (fits) return true;
    auto unit_placement = placement.units.begin();
    for (; unit_placement != placement.units.end() && ++unit_placement->device == devices;
         ++unit_placement)
      unit_placement->device = 0;
    if (unit_placement == placement.units.end()) return false;
  }
}

PlacementOptions with_flags(PlacementOptions options, const std::vector<std::string>& flags) {
  if (flags[0] == "--context") options.context = parse_integer(flags[1]);
  if (flags[0] == "--batch") options.batch = parse_integer(flags[1]);
  if (flags[0] == "--kv-cache")
    options.kv_cache = flags[1] == "8" ? KvCache::bits8 : KvCache::bits16;
  if (flags[0] == "--device-map") options.device_map = flags[1];
  if (flags[0] == "--offload") options.offload = true;
  if (flags[0] == "--quantize") options.quantize = flags[1];
  if (flags.size() == 4 && flags[2] == "--quantize-head") options.quantize_head = flags[3];
  if (flags[0] == "--max-memory") {
    options.max_memory.clear();
    for (const std::string_view entry : split(flags[1], ',')) {
      options.max_memory[std::string(split(entry, '=')[0])] = parse_size(split(entry, '=')[1]);
    }
  }
  return options;
}

TEST(PlannerProperty, NeverSpillsWhenAFitExists) {
  std::mt19937 random(3);
  int spilled = 0;
  for (int round = 0; round < 120; ++round) {
    Graph model = TinyModel({.layers = 3, .tied = round % 2 == 0, .zeros = true}).fused();
    uint64_t total = 0;
    for (Parameter& parameter : model.parameters) {
      if (parameter.name.ends_with("up_proj.weight")) parameter.matrix.rows *= 1 + random() % 3 * 4;
      total += parameter.matrix.bytes();
    }
    PlacementOptions options{.context = 16};
    for (const char* name : {"cpu:0", "cpu:1", "cpu:2"})
      options.max_memory[name] = total / 5 + random() % (total / 2);
    const Plan plan = plan_of(model, options);
    ASSERT_TRUE(plan.fits);
    EXPECT_EQ(plan.offloaded_bytes == 0, any_fit_in_memory(model, plan)) << plan.to_json();
    spilled += plan.offloaded_bytes > 0 ? 1 : 0;
  }
  EXPECT_THAT(spilled, testing::AllOf(testing::Gt(20), testing::Lt(100)));
}

TEST(PlannerProperty, KeepsItsBudgetsOrSuggestsFlagsThatDo) {
  std::mt19937 random(4);
  const Graph models[] = {TinyModel({.zeros = true}).fused(),
                          TinyModel({.tied = true, .biases = true, .zeros = true}).fused(),
                          TinyModel({.ffn = 32, .zeros = true, .experts = 6}).fused()};
  const char* strategies[] = {"auto", "balanced", "balanced_low_0", "sequential"};
  int refused = 0;
  for (int round = 0; round < 96; ++round) {
    const Graph& model = models[round % 3];
    PlacementOptions options{.offload = random() % 2 == 0,
                             .device_map = strategies[round % 4],
                             .context = 1 + random() % 200,
                             .batch = 1 + random() % 3,
                             .kv_cache = static_cast<KvCache>(random() % 3)};
    for (const char* name : {"0", "2", "cpu"}) {
      if (random() % 3 > 0 || name == std::string("cpu"))
        options.max_memory[name] = random() % 4 * (random() % 300'000);
    }
    const Plan plan = plan_of(model, options);
    EXPECT_EQ(Plan::from_json(plan.to_json()).to_json(), plan.to_json());
    if (plan.fits) {
      for (const DevicePlan& device : plan.devices)
        EXPECT_LE(device.total_bytes(), device.budget_bytes);
      Plan recounted = plan;
      record_placement(model, placement_of(plan, model), 16 * kMiB, recounted);
      EXPECT_EQ(recounted.to_json(), plan.to_json());
      EXPECT_TRUE(options.offload || !placement_of(plan, model).offloads());
      continue;
    }
    ++refused;
    EXPECT_GT(plan.shortfall_bytes, 0);
    EXPECT_FALSE(plan.suggestions.empty()) << plan.to_json();
    for (const Suggestion& suggestion : plan.suggestions) {
      EXPECT_TRUE(plan_of(model, with_flags(options, suggestion.flags)).fits) << plan.to_json();
    }
  }
  EXPECT_GT(refused, 10);
}

TEST(Lifetimes, LiveActivationsNeverOverlap) {
  const Graph model = TinyModel({.zeros = true}).unfused();
  std::mt19937 random(5);
  std::vector<uint64_t> bytes(model.activations.size());
  for (uint64_t& size : bytes) size = 1 + random() % 100;
  const std::vector<uint64_t> offsets = assign_offsets(model, bytes);

  std::vector<ActivationId> owners(10'000, -1);
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) {
      std::fill_n(&owners.at(offsets[node.output]), bytes[node.output], node.output);
      for (const ActivationId input : node.inputs) {
        EXPECT_THAT(std::vector(&owners[offsets[input]], &owners[offsets[input] + bytes[input]]),
                    testing::Each(input));
      }
    }
  }
  EXPECT_EQ(owners[800], -1) << "memory is not reused";
}

}  // namespace
}  // namespace shardfit::test
