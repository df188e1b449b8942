// Compares whole models on GPUs with the CPU and the reference device, over many placements.

#include <random>

#include "base/limits.h"
#include "gpus.h"
#include "model/passes/quantize.h"
#include "shardfit/shardfit.h"

namespace shardfit::test {
namespace {

TEST(CudaModel, EveryPlacementEqualsTheReference) {
  const UnitPlacement unit_placements[] = {{0},
                                           {1},
                                           {2},
                                           {3},
                                           {.device = 0, .streamed = true},
                                           {.device = 1, .storage_device = 2},
                                           {.device = 2, .prefill_device = 0},
                                           {.device = 3, .prefill_device = 1},
                                           {.device = 2, .streamed = true, .prefill_device = 1}};
  std::mt19937 random(1);
  for (const bool tied : {false, true}) {
    TinyShape shape = kShape;
    shape.tied = tied;
    const TinyModel files(shape);
    const Graph models[] = {files.fused(), files.unfused()};
    const Logits expected = prompt_and_answer(*load(files, models[0], on_gpus(models[0], {3})));
    for (size_t round = 0; round < std::size(unit_placements); ++round) {
      const Graph& model = models[round % 3 / 2];
      Placement placement = on_gpus(model, unit_placements[round]);
      for (UnitPlacement& unit_placement : placement.units)
        unit_placement =
            tied ? unit_placements[random() % std::size(unit_placements)] : unit_placement;
      placement.config.chunk_tokens = placement.config.logit_rows = 9 + random() % 9;
      placement.config.piece_bytes = 1000 + random() % 20'000;
      EXPECT_THAT(prompt_and_answer(*load(files, model, placement, {}, {.enabled = tied})),
                  matches(expected))
          << "round " << round << (tied ? ", mixed" : "");
    }
  }
}

TEST(CudaModel, QuantizedOnLoadEqualsTheReferenceWhereverItIsKept) {
  const TinyModel files({.hidden = 32, .ffn = 64, .layers = 3, .vocabulary = 90, .tied = true});
  for (const char* scheme : {"W4A16_ASYM", "FP8_BLOCK", "MXFP4A16"}) {
    Graph model = files.unfused();
    quantize_on_load(model, {scheme, "W8A16", std::nullopt}, {});
    fuse(model);
    Placement placement = on_gpus(model);
    placement.units[0] = placement.units[2] = {.device = 1, .streamed = true};
    placement.units[3] = {.device = 2, .prefill_device = 0};
    placement.config.piece_bytes = 1000;
    EXPECT_THAT(prompt_and_answer(*load(files, model, placement)),
                matches(prompt_and_answer(*load(files, model, on_gpus(model, {3})))))
        << scheme;
  }
}

TEST(CudaModel, ExpertsAndWindowsEqualTheReferenceWhereverTheyAreKept) {
  struct MoePlacement {
    UnitPlacement blocks;
    UnitPlacement experts;
  };
  const MoePlacement all[] = {
      {{0}, {0}},
      {{0}, {1}},
      {{0}, {2}},
      {{0}, {.device = 0, .storage_device = 2}},
      {{1}, {.device = 1, .streamed = true}},
      {{.device = 2, .prefill_device = 0}, {.device = 2, .prefill_device = 0}},
      {{0}, {.device = 2, .streamed = true, .prefill_device = 0}}};
  const TinyModel files(kMoeShape);
  Graph model = files.fused();
  for (const bool quantized : {false, true}) {
    if (quantized) quantize_on_load(model, {"MXFP4A16", "", std::nullopt}, {});
    // The prompt wraps around the KV ring, and its first chunk is attended to in two slices.
    const auto logits = [&](Placement placement) {
      placement.config.chunk_tokens = 30;
      placement.config.gpu_workspace = full_speed_gpu_workspace(model, placement.config);
      placement.config.piece_bytes = 8 * kKiB;
      EXPECT_EQ(ring_pages(model.states[0], placement.config), 2);
      return prompt_and_answer(*load(files, model, placement), 35, 4);
    };
    const Logits expected = logits(on_gpus(model, {3}));
    for (size_t i = quantized ? 3 : 0; i < std::size(all); i += quantized ? 3 : 1) {
      Placement placement = on_gpus(model, all[i].blocks);
      for (size_t unit = 0; unit < model.units.size(); ++unit) {
        if (model.units[unit].is_experts()) placement.units[unit] = all[i].experts;
      }
      // On GPU 0 some experts stay cached. GPU 1 has the smallest expert cache that works.
      placement.expert_caches = {quantized ? 15 * kKiB : 120 * kKiB, 0, 0, 0};
      EXPECT_THAT(logits(placement), matches(expected)) << i << (quantized ? ", quantized" : "");
    }
  }
}

TEST(CudaModel, RemoteExpertsAreNeitherRunNorFetched) {
  const TinyModel files(kMoeShape);
  const Graph whole = files.fused();
  const auto holding = [&](Range held) {
    Graph model = whole;
    for (PlacementUnit& unit : model.units) {
      for (Node& node : unit.nodes) {
        if (auto* route = std::get_if<node::Route>(&node.kind)) route->routing.local_experts = held;
      }
    }
    return model;
  };
  const auto loaded = [&](const Graph& model, const UnitPlacement& experts) {
    Placement placement = on_gpus(model, {experts.device});
    for (size_t unit = 0; unit < model.units.size(); ++unit) {
      if (model.units[unit].is_experts()) placement.units[unit] = experts;
    }
    placement.expert_caches.assign(placement.devices.size(), 0);
    return load(files, model, placement);
  };
  const Graph some = holding({0, 2});
  const Logits expected = prompt_and_answer(*loaded(some, {3}));
  EXPECT_THAT(prompt_and_answer(*loaded(whole, {3})), testing::Not(matches(expected)));
  for (const UnitPlacement& unit_placement :
       {UnitPlacement{0}, UnitPlacement{.device = 0, .streamed = true}, UnitPlacement{2},
        UnitPlacement{.device = 2, .streamed = true}}) {
    EXPECT_THAT(prompt_and_answer(*loaded(some, unit_placement)), matches(expected))
        << unit_placement.device;
  }

  const auto idle = loaded(holding({}), {.device = 2, .streamed = true});
  prompt_and_answer(*idle);
  EXPECT_EQ(idle->disk_bytes(), 0);
}

TEST(CudaModel, TheCpuGoesOnWithEveryKindOfCacheThatAGpuFilled) {
  const TinyModel files(kShape);
  const Graph model = files.fused();
  for (const KvEncoding encoding : {KvEncoding::bf16, KvEncoding::int8}) {
    const auto logits = [&](const UnitPlacement& unit_placement) {
      Placement placement = on_gpus(model, unit_placement);
      placement.config.kv = encoding;
      placement.config.piece_bytes = kMiB;
      return prompt_and_answer(*load(files, model, placement));
    };
    // A few entries may round the other way, each by 1/128 of its size.
    EXPECT_THAT(logits({.device = 2, .prefill_device = 0}),
                testing::Pointwise(testing::FloatNear(1e-2F), logits({2})));
  }
}

class CudaApi : public testing::Test {
 protected:
  std::vector<Generation> answers(PlacementOptions options) {
    options.context = 40;
    options.batch = 3;
    options.activations = Activations::float32;
    const std::vector<Input> inputs = {Input::token_ids({5}), Input::token_ids({1, 2, 3, 4, 5}),
                                       Input::token_ids(std::vector<int32_t>(20, 7))};
    return Model(files, options)
        .generate_batch(inputs, {.max_new_tokens = 5,
                                 .temperature = 0.9,
                                 .top_k = 20,
                                 .repetition_penalty = 1.2,
                                 .seed = 4});
  }

  TinyModel folder{kShape};
  ModelFiles files{folder.path()};
};

TEST_F(CudaApi, ABatchSampledOnAGpuEqualsOneOnTheCpu) {
  const std::vector<Generation> expected = answers({.devices = {"cpu"}});
  const std::vector<Generation> found = answers({.devices = {"cuda:0"}});
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_EQ(found[i].token_ids, expected[i].token_ids);
}

TEST_F(CudaApi, RanksAnswerAsTheCpuDoes) {
  const std::vector<Generation> expected = answers({.devices = {"cpu"}});
  for (const char* second : {"cpu", "cuda:1"}) {
    if (second != std::string("cpu") && cuda::driver().gpus < 2) continue;
    for (const int tp : {1, 2}) {
      const auto found = answers({.devices = {"cuda:0", second}, .tp = tp, .pp = 2 / tp});
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_EQ(found[i].token_ids, expected[i].token_ids);
    }
  }
}

TEST_F(CudaApi, ByDefaultEveryGpuComesBeforeTheCpuAndAnEarlierModelChangesNoPlan) {
  const Plan plan = files.plan({.context = 16});
  ASSERT_EQ(plan.devices.size(), cuda::driver().gpus + 1);
  EXPECT_EQ(plan.devices.back().name, "cpu");
  EXPECT_EQ(plan.placements[1].decode, "cuda:0");
  EXPECT_GT(plan.devices[0].driver_reserve_bytes, 0);
  for (int round = 0; round < 2; ++round) {
    Model(files, plan).generate(Input::token_ids({1}), {.max_new_tokens = 2});
    EXPECT_EQ(files.plan({.context = 16}).to_json(), plan.to_json());
  }
}

TEST_F(CudaApi, APlanLargerThanTheGpuIsRefusedAndTheGpuStaysUsable) {
  const PlacementOptions huge{.max_memory = {{"0", 1024 * kGiB}}, .context = 1 << 22, .batch = 512};
  EXPECT_THAT(error_of<IoError>([&] { Model(files, huge); }), testing::HasSubstr("has only"));
  EXPECT_EQ(answers({.devices = {"cuda:0"}}).size(), 3);
}

}  // namespace
}  // namespace shardfit::test
