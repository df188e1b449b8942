// Tests the planner on one rank: byte counts, fill strategies, offload and device map files.

#include "base/strings.h"
#include "plan/placement.h"
#include "planning.h"

namespace shardfit::test {
namespace {

using testing::_;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;

constexpr uint64_t kLayerBytes = 147'968;
constexpr uint64_t kEmbeddingBytes = 65'536;
constexpr uint64_t kModelBytes = 4 * kLayerBytes + 2 * kEmbeddingBytes + 256;

Graph zero_model(TinyShape shape = {}) {
  shape.zeros = true;
  return TinyModel(shape).fused();
}

TEST(Planner, CountsWeightsAndCacheExactly) {
  const Graph model = zero_model();
  const auto device = [&](KvCache cache) {
    return plan_of(model, {.context = 64, .batch = 3, .kv_cache = cache}).devices.at(0);
  };
  EXPECT_EQ(device(KvCache::f32).weights_bytes, kModelBytes);
  EXPECT_EQ(device(KvCache::f32).kv_cache_bytes, 3 * 64 * 1024);
  EXPECT_EQ(device(KvCache::bits16).kv_cache_bytes, 3 * 64 * 512);
  EXPECT_EQ(device(KvCache::bits8).kv_cache_bytes, 3 * 64 * (256 + 64));
}

TEST(Planner, AWindowKeepsOnlyItsTokensAndSomeNewOnes) {
  const Graph model =
      zero_model({.more_config = {{"model_type", "mistral"}, {"sliding_window", 128}}});
  const auto tokens = [&](int64_t context) {
    const Plan plan = plan_of(model, {.context = context, .batch = 3, .kv_cache = KvCache::f32});
    return plan.devices.at(0).kv_cache_bytes / 3 / 1024;
  };
  EXPECT_EQ(tokens(64), 64);
  EXPECT_EQ(tokens(4096), 160);
  EXPECT_EQ(tokens(100'000), 160);
}

class PlannerOfExperts : public testing::Test {
 protected:
  static constexpr int kLayers = 8;
  static constexpr uint64_t kLayerExpertBytes = sizeof(float) * 16 * 3 * 64 * 128;

  Plan plan(const std::map<std::string, uint64_t>& budgets, const char* strategy = "auto") const {
    return plan_of(model, {.max_memory = budgets, .device_map = strategy, .context = 16});
  }
  /// Returns the device that stores the module `child` in each layer.
  static std::string stores_of(const Plan& plan, const std::string& child) {
    std::string text;
    for (const ModulePlacement& entry : plan.placements) {
      const bool is_block = std::ranges::count(entry.module, '.') == 2;
      if (is_block || entry.module.ends_with(child)) text += entry.stored + " ";
    }
    return text;
  }
  static std::string runs(const std::vector<std::pair<int, std::string>>& counts) {
    std::string text;
    for (const auto& [count, store] : counts) {
      for (int i = 0; i < count; ++i) text += store + " ";
    }
    return text;
  }

  Graph model = zero_model({.layers = kLayers, .experts = 16});
};

TEST_F(PlannerOfExperts, TheGpuGetsAllAttentionAndThenExperts) {
  const Plan found = plan({{"0", 3 * kLayerExpertBytes}, {"cpu", kGiB}});
  EXPECT_EQ(stores_of(found, "self_attn"), runs({{8, "cuda:0"}}));
  EXPECT_EQ(stores_of(found, "mlp.gate"), runs({{8, "cuda:0"}}));
  EXPECT_EQ(stores_of(found, "mlp.experts"), runs({{2, "cuda:0"}, {6, "cpu"}}));
}

TEST_F(PlannerOfExperts, NoBlockLiesOnTwoEqualGpus) {
  for (const char* strategy : {"auto", "balanced", "sequential"}) {
    for (const uint64_t budget : {3 * kLayerExpertBytes, 5 * kLayerExpertBytes}) {
      const Plan found = plan({{"0", budget}, {"1", budget}, {"cpu", kGiB}}, strategy);
      EXPECT_TRUE(found.fits);
      EXPECT_THAT(found.notes, testing::IsEmpty()) << strategy;
      const std::string blocks = stores_of(found, "self_attn");
      const std::string experts = stores_of(found, "mlp.experts");
      for (int layer = 0; layer < kLayers; ++layer) {
        EXPECT_THAT(split(experts, ' ')[layer], testing::AnyOf("cpu", split(blocks, ' ')[layer]));
      }
    }
  }
}

TEST_F(PlannerOfExperts, WhereMemoryBarelySufficesOnlyTheLastBlocksMakeWayForExperts) {
  const uint64_t block = kLayerBytes - sizeof(float) * 3 * 64 * 128;
  const auto attending_on_gpu = [&](uint64_t budget) {
    const Plan found = plan({{"0", budget}, {"cpu", 13 * kLayerExpertBytes / 2}});
    const std::string blocks = stores_of(found, "self_attn");
    return found.offloaded_bytes > 0 ? -1 : std::ranges::count(split(blocks, ' '), "cuda:0");
  };
  uint64_t enough = 3 * kLayerExpertBytes;
  while (attending_on_gpu(enough - block / 4) == kLayers) enough -= block / 4;
  EXPECT_GE(attending_on_gpu(enough - block / 2), kLayers - 1);
  EXPECT_GE(attending_on_gpu(enough - 2 * block), kLayers - 3);
}

TEST_F(PlannerOfExperts, ExpertsOnDiskGetTheRestOfEachBudgetAsTheirCache) {
  const Plan found = plan({{"cpu:0", 2 * kLayerExpertBytes}, {"cpu:1", kLayerExpertBytes}});
  EXPECT_THAT(stores_of(found, "self_attn"), Not(HasSubstr("disk")));
  EXPECT_EQ(stores_of(found, "mlp.experts"), runs({{8, "disk"}}));
  for (const DevicePlan& device : found.devices) {
    EXPECT_GT(device.expert_cache_bytes, device.budget_bytes / 2);
    EXPECT_LT(device.budget_bytes - device.total_bytes(), kLayerExpertBytes / 16);
  }
}

TEST_F(PlannerOfExperts, TheHostIsNotLeftIdleBesideTheDisk) {
  const uint64_t budget = 5 * kLayerExpertBytes / 2;
  const Plan found = plan({{"0", budget}, {"1", budget}, {"cpu", budget}});
  EXPECT_GT(found.offloaded_bytes, 0);
  for (const DevicePlan& device : found.devices) {
    EXPECT_LT(device.budget_bytes - device.total_bytes(), kLayerExpertBytes) << device.name;
  }
}

TEST_F(PlannerOfExperts, ASmallShortfallSendsFewLayersToDisk) {
  const Plan found = plan({{"cpu", kLayers * kLayerExpertBytes}});
  EXPECT_EQ(stores_of(found, "mlp.experts"), runs({{6, "cpu"}, {2, "disk"}}));
  EXPECT_GE(found.devices[0].expert_cache_bytes, kLayerExpertBytes);
}

TEST_F(PlannerOfExperts, ASavedPlanMaySetOnlyExpertsApart) {
  Plan found = plan({{"cpu", kLayerExpertBytes}});
  ASSERT_THAT(found.placements[2].module, testing::StartsWith("model.layers.0."));
  found.placements[2].stored = "disk";
  EXPECT_THAT(error_of<InputError>([&] { placement_of(found, model); }),
              HasSubstr("splits model.layers.0"));
  found.placements.resize(1);
  EXPECT_THAT(error_of<InputError>([&] { placement_of(found, model); }),
              HasSubstr("lacks model.layers.0"));
}

TEST(Planner, TwoDevicesOfALittleOverHalfNeedNoDisk) {
  for (const char* strategy : {"auto", "balanced", "balanced_low_0"}) {
    const Plan plan = plan_of(zero_model(), {.max_memory = {{"cpu:0", 400'000}, {"cpu:1", 400'000}},
                                             .device_map = strategy,
                                             .context = 16});
    EXPECT_TRUE(plan.fits);
    EXPECT_EQ(plan.offloaded_bytes, 0) << strategy;
    EXPECT_EQ(plan.devices[0].weights_bytes + plan.devices[1].weights_bytes, kModelBytes);
  }
}

TEST(Planner, AutoKeepsToOneDeviceWhereOneWillDo) {
  const Plan plan =
      plan_of(zero_model(), {.max_memory = {{"0", 500'000}, {"1", kGiB}}, .context = 16});
  EXPECT_THAT(stores(plan), Not(HasSubstr("cuda:0")));
}

TEST(Planner, BalancedUsesBothDevicesAndCountsTiedWeightsOnce) {
  const Plan plan = plan_of(zero_model({.vocabulary = 4096, .tied = true}),
                            {.max_memory = {{"0", 10'000'000}, {"1", 10'000'000}},
                             .device_map = "balanced",
                             .context = 16});
  EXPECT_EQ(plan.devices[0].weights_bytes, 16 * kEmbeddingBytes);
  EXPECT_EQ(plan.devices[1].weights_bytes, 4 * kLayerBytes + 256);
  EXPECT_EQ(plan.placements.front().stored, plan.placements.back().stored);
}

TEST(Planner, BalancedLowZeroKeepsTheFirstDeviceLightest) {
  const auto placed = [](std::map<std::string, uint64_t> budgets) {
    return stores(
        plan_of(zero_model(),
                {.max_memory = std::move(budgets), .device_map = "balanced_low_0", .context = 16}));
  };
  EXPECT_EQ(placed({{"0", kMiB}, {"3", kMiB}}), "cuda:3 cuda:3 cuda:3 cuda:3 cuda:3 cuda:3 cuda:3");
  EXPECT_EQ(placed({{"0", kMiB}, {"1", 0}, {"2", kMiB}, {"3", kMiB}}),
            "cuda:2 cuda:2 cuda:2 cuda:3 cuda:3 cuda:3 cuda:3");
  EXPECT_EQ(placed({{"0", kMiB}, {"1", 600'000}}),
            "cuda:1 cuda:1 cuda:1 cuda:1 cuda:0 cuda:0 cuda:0");
}

TEST(Planner, SequentialFillsGpusThenTheCpuThenTheDisk) {
  const Plan plan = plan_of(zero_model(), {.max_memory = {{"cpu", 200'000}, {"0", 260'000}},
                                           .device_map = "sequential",
                                           .context = 16});
  EXPECT_THAT(stores(plan), testing::StartsWith("cuda:0 cuda:0 cpu disk disk"));
}

TEST(Planner, AnUntiedEmbeddingIsTheFirstToGoToDisk) {
  const Plan plan =
      plan_of(zero_model({.vocabulary = 4096}), {.max_memory = {{"cpu", 2 * kMiB}}, .context = 16});
  EXPECT_EQ(stores(plan), "disk cpu cpu cpu cpu cpu cpu");
  EXPECT_EQ(plan.offloaded_bytes, 16 * kEmbeddingBytes);
}

TEST(Planner, HardwareFileChangesTheChoice) {
  const ScratchFolder folder;
  PlacementOptions options{.max_memory = {{"0", kGiB}, {"1", kGiB}}};
  EXPECT_EQ(plan_of(zero_model(), options).devices[0].weights_bytes, kModelBytes);
  options.hardware = folder.write(
      "h.json",
      R"({"devices": [{"name": "cuda:1", "read_bytes_per_second": 3e12, "flops": 7e14}]})");
  EXPECT_EQ(plan_of(zero_model(), options).devices[1].weights_bytes, kModelBytes);
}

TEST(Planner, HardwareFileMayHaveOneEntryButNotNone) {
  const ScratchFolder folder;
  const auto speed_with = [&](const char* hardware) {
    PlacementOptions options{.max_memory = {{"cpu", kModelBytes / 2}}};
    options.hardware = folder.write("h.json", hardware);
    return plan_of(zero_model(), options).predicted_tokens_per_second;
  };
  EXPECT_LT(speed_with(R"({"devices": [{"name": "Disk", "read_bytes_per_second": 1e6}]})"),
            speed_with(R"({"network_bytes_per_second": 1e9})"));
  EXPECT_THAT(error_of([&] { speed_with("{}"); }), HasSubstr("needs 'devices'"));
}

// Each block has 218M weights, so that FLOPs and bytes matter more than latency.
class GpuBesideHost : public testing::Test {
 protected:
  const ModulePlacement& last_block(const std::string& hardware) {
    options.hardware = folder.write("hardware.json", hardware);
    plan = plan_of(model, options);
    EXPECT_TRUE(plan.fits);
    EXPECT_EQ(placement_of(Plan::from_json(plan.to_json()), model).config.least_prefill_tokens,
              plan.least_prefill_tokens);
    return plan.placements[4];
  }
  static std::string link(const char* rate) {
    return R"({"links": [{"from": "cpu", "to": "cuda:0", "bytes_per_second": )" +
           std::string(rate) + "}]}";
  }

  Graph model = zero_model({.hidden = 4096, .ffn = 14336, .heads = 32, .kv_heads = 8});
  ScratchFolder folder;
  PlacementOptions options{.max_memory = {{"0", 2 * kGiB}, {"cpu", 8 * kGiB}}, .context = 1024};
  Plan plan;
};

TEST_F(GpuBesideHost, PrefillAndDecodeEachGoWhereTheyAreFaster) {
  EXPECT_THAT(last_block(link("1e7")), FieldsAre(_, "cpu", "cpu", "cpu"));
  EXPECT_THAT(last_block(link("1e12")), FieldsAre(_, "cpu", "cuda:0", "cuda:0"));
  EXPECT_EQ(plan.devices[1].kv_cache_bytes, 0);
  EXPECT_THAT(last_block(link("2e9")), FieldsAre(_, "cpu", "cuda:0", "cpu"));
  EXPECT_GT(plan.devices[1].kv_cache_bytes, 0);
  // A weight takes 4 / 2e9 seconds on the link, and 4 / 24e9 + 2 * tokens / 160e9 on two cores.
  EXPECT_NEAR(plan.least_prefill_tokens, 147, 2);
}

TEST_F(GpuBesideHost, MappedHostAndDiskBlocksAreStreamedToTheGpuToo) {
  options.device_map = folder.write("map.json", R"({"": "cpu", "model.layers.0": 0})");
  EXPECT_THAT(last_block(link("12e9")), FieldsAre(_, "cpu", "cuda:0", "cpu"));
  options.device_map = "auto";
  options.max_memory["cpu"] = kGiB;
  EXPECT_THAT(last_block(link("12e9")), FieldsAre(_, "disk", "cuda:0", _));
}

TEST_F(GpuBesideHost, ASavedPlanMayStreamOnlyFromTheHost) {
  last_block(link("12e9"));
  for (const ModulePlacement& bad : {ModulePlacement{"model.layers.3", "cuda:0", "cpu", "cpu"},
                                     {"model.layers.3", "cpu", "cpu", "cuda:0"},
                                     {"model.layers.3", "disk", "cpu", "cuda:0"}}) {
    plan.placements[4] = bad;
    EXPECT_THAT(error_of([&] { placement_of(plan, model); }),
                HasSubstr("only the disk or the host"));
  }
}

TEST(Planner, UsesEachLayersTrueSize) {
  // Layer 0 keeps its size; the others grow as expert layers would.
  Graph model = zero_model();
  for (Parameter& parameter : model.parameters) {
    if (parameter.name.ends_with("up_proj.weight") &&
        !parameter.name.starts_with("model.layers.0")) {
      parameter.matrix.rows *= 33;
    }
  }
  constexpr uint64_t kLarge = kLayerBytes + kMiB;
  const Plan plan =
      plan_of(model, {.max_memory = {{"0", 2 * kLarge + 20'000},
                                     {"1", kLarge + kLayerBytes + 2 * kEmbeddingBytes + 20'000}},
                      .context = 16});
  EXPECT_EQ(plan.offloaded_bytes, 0);
  EXPECT_EQ(plan.devices[0].weights_bytes / 1024, 2 * kLarge / 1024);
}

TEST(Planner, GivesTheShortfallAndTheLongestContextThatFits) {
  const Graph model = zero_model();
  PlacementOptions options{.max_memory = {{"cpu", kModelBytes + 110'000}},
                           .offload = false,
                           .context = 2048,
                           .activations = Activations::float32};
  const Plan plan = plan_of(model, options);
  ASSERT_FALSE(plan.fits);
  EXPECT_THAT(plan.suggestions.front().flags, ElementsAre("--context", "96"));
  options.max_memory["cpu"] += plan.shortfall_bytes - 1;
  EXPECT_FALSE(plan_of(model, options).fits);
  options.max_memory["cpu"] += 1;
  EXPECT_TRUE(plan_of(model, options).fits);
}

TEST(Planner, LowersOnlyADefaultContextOrBatchToAvoidOffload) {
  const Graph model = zero_model();
  PlacementOptions options{.max_memory = {{"cpu", kModelBytes + 400'000}}};
  const Plan lowered = plan_of(model, options);
  EXPECT_LT(lowered.context, 2048);
  EXPECT_EQ(lowered.offloaded_bytes, 0);
  EXPECT_THAT(lowered.notes, ElementsAre(HasSubstr("context is lowered")));
  EXPECT_EQ(plan_of(model, options, {.context = 256, .batch = 8}).batch, 2);
  options.context = 1024;
  EXPECT_GT(plan_of(model, options).offloaded_bytes, 0);
}

TEST(Planner, ADefaultContextIsLoweredToFitButStaysUseful) {
  const Graph model = zero_model({.more_config = {{"max_position_embeddings", 8192}}});
  const auto planned = [&](uint64_t budget, bool offload) {
    return plan_of(model, {.max_memory = {{"cpu", budget}}, .offload = offload});
  };
  const Plan streamed = planned(kModelBytes + 50'000, true);
  EXPECT_TRUE(streamed.fits);
  EXPECT_GT(streamed.offloaded_bytes, 0);
  EXPECT_GE(streamed.context, 256);
  const uint64_t least = 1000 + planned(1000, false).shortfall_bytes;
  EXPECT_EQ(planned(least, false).context, 256);
  EXPECT_TRUE(planned(least, false).fits);
  EXPECT_FALSE(planned(least - 1, false).fits);
}

TEST(Planner, ADefaultBudgetStaysWithinTheCgroupAndShowsItsSource) {
  const Plan plan =
      plan_graph(
          {std::make_shared<Graph>(zero_model()), {.devices = {"cpu:0", "cpu:1"}}, {}, 16 * kMiB},
          {{768 * kMiB, "cgroup memory.max"}, 2}, {})
          .report;
  EXPECT_LE(plan.devices[0].budget_bytes + plan.devices[1].budget_bytes + plan.host_overhead_bytes,
            768 * kMiB);
  EXPECT_GT(plan.devices[0].budget_bytes, 300 * kMiB);
  EXPECT_EQ(plan.devices[0].budget_source, "cgroup memory.max");
}

TEST(Planner, NotesAnIgnoredDiskBudgetInAnyLetterCase) {
  // The note appears only if more than the budget is offloaded, and this model takes 3 GiB.
  const Graph model = zero_model({.hidden = 4096, .ffn = 14336, .heads = 32, .kv_heads = 8});
  const auto notes = [&](const char* disk) {
    return plan_of(model, {.max_memory = {{"cpu", 256 * kMiB}, {disk, kGiB}}, .context = 16}).notes;
  };
  EXPECT_THAT(notes("disk"), ElementsAre(HasSubstr("the budget for disk is ignored")));
  EXPECT_EQ(notes("DISK"), notes("disk"));
}

TEST(Planner, RefusesBadOptions) {
  const Graph model = zero_model();
  const std::pair<PlacementOptions, std::string> cases[] = {
      {{.devices = {"cpu", "cpu:1"}}, "do not mix"},
      {{.devices = {"tpu"}}, "'tpu' is not a device"},
      {{.devices = {"disk"}}, "name a device to run"},
      {{.devices = {"cuda:0"}}, "no GPU cuda:0"},
      {{.devices = {"cpu"}, .max_memory = {{"0", 1}}}, "which --devices leaves out"},
      {{.max_memory = {{"0", 1}, {"cuda:0", 1}}}, "twice"},
      {{.device_map = "balance"}, "'balance' is neither"},
      {{.context = limits::kContext + 1}, "--context is 16777217"},
      {{.batch = 0}, "--batch is 0"},
  };
  for (const auto& pair : cases)
    EXPECT_THAT(error_of([&] { plan_of(model, pair.first); }), HasSubstr(pair.second));
}

class DeviceMapFile : public testing::Test {
 protected:
  Plan plan(const std::string& map, const TinyShape& shape = {}) {
    return plan_of(zero_model(shape), {.device_map = folder.write("map.json", map), .context = 16},
                   {}, {.warn = [&](std::string_view message) { warnings.emplace_back(message); }});
  }

  ScratchFolder folder;
  std::vector<std::string> warnings;
};

TEST_F(DeviceMapFile, AKeyCoversOnlyWhatLiesUnderIt) {
  const Plan found =
      plan(R"({"": "cpu", "model.layers.1": "disk", "model.rotary_emb": "cpu"})", {.layers = 12});
  EXPECT_EQ(stores(found), "cpu cpu disk cpu cpu cpu cpu cpu cpu cpu cpu cpu cpu cpu cpu");
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(DeviceMapFile, NamesWhatIsWrong) {
  EXPECT_THAT(error_of([&] { plan(R"({"model": "cpu"})"); }),
              HasSubstr("no device for lm_head.weight"));
  EXPECT_THAT(error_of([&] { plan(R"({"": "cpu", "model.layers.2.mlp": "disk"})"); }),
              HasSubstr("splits model.layers.2"));
  EXPECT_THAT(error_of([&] { plan(R"({"": -1})"); }), HasSubstr("-1"));
  plan(R"({"": "cpu", "model.layers.9": "disk"})");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("'model.layers.9' names no module")));
}

TEST_F(DeviceMapFile, SeparatedTiedWeightsAreCopiedAndBudgeted) {
  EXPECT_TRUE(plan(R"({"model": "cpu:0"})", {.tied = true}).fits);
  const Plan found = plan(R"({"model": "cpu:0", "lm_head": "cpu:1"})", {.tied = true});
  EXPECT_EQ(found.devices[1].weights_bytes, kEmbeddingBytes);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("each gets a copy")));
}

}  // namespace
}  // namespace shardfit::test
