#include <random>

#include "base/limits.h"
#include "gpus.h"
#include "model/passes.h"
#include "shardfit/shardfit.h"

namespace shardfit::test {
namespace {

TEST(CudaModel, EveryPlacementEqualsTheReference) {
  const Home homes[] = {{0},
                        {1},
                        {2},
                        {3},
                        {.device = 0, .streamed = true},
                        {.device = 1, .lender = 2},
                        {.device = 2, .prefill = 0},
                        {.device = 3, .prefill = 1},
                        {.device = 2, .streamed = true, .prefill = 1}};
  std::mt19937 random(1);
  for (const bool tied : {false, true}) {
    TinyShape shape = kShape;
    shape.tied = tied;
    const TinyModel files(shape);
    const Description models[] = {files.fused(), files.unfused()};
    const Logits expected = prompt_and_answer(*load(files, models[0], on_gpus(models[0], {3})));
    for (size_t round = 0; round < std::size(homes); ++round) {
      const Description& model = models[round % 3 / 2];
      Placement placement = on_gpus(model, homes[round]);
      for (Home& home : placement.homes) home = tied ? homes[random() % std::size(homes)] : home;
      placement.sizing.chunk_tokens = placement.sizing.logit_rows = 9 + random() % 9;
      placement.sizing.piece_bytes = 1000 + random() % 20'000;
      EXPECT_THAT(prompt_and_answer(*load(files, model, placement)), matches(expected))
          << "round " << round << (tied ? ", mixed" : "");
    }
  }
}

TEST(CudaModel, QuantizedOnLoadEqualsTheReferenceWhereverItIsKept) {
  const TinyModel files({.hidden = 32, .ffn = 64, .layers = 3, .vocabulary = 90, .tied = true});
  for (const char* scheme : {"W4A16_ASYM", "FP8_BLOCK", "MXFP4A16"}) {
    Description model = files.unfused();
    quantize_on_load(model, {scheme, "W8A16", std::nullopt}, {});
    fuse(model);
    Placement placement = on_gpus(model);
    placement.homes[0] = placement.homes[2] = {.device = 1, .streamed = true};
    placement.homes[3] = {.device = 2, .prefill = 0};
    placement.sizing.piece_bytes = 1000;
    EXPECT_THAT(prompt_and_answer(*load(files, model, placement)),
                matches(prompt_and_answer(*load(files, model, on_gpus(model, {3})))))
        << scheme;
  }
}

TEST(CudaModel, TheCpuGoesOnWithEveryKindOfCacheThatAGpuFilled) {
  const TinyModel files(kShape);
  const Description model = files.fused();
  for (const KvEncoding encoding : {KvEncoding::bf16, KvEncoding::int8}) {
    const auto logits = [&](const Home& home) {
      Placement placement = on_gpus(model, home);
      placement.sizing.kv = encoding;
      placement.sizing.piece_bytes = kMiB;
      return prompt_and_answer(*load(files, model, placement));
    };
    // A few entries may round the other way, each by 1/128 of its size.
    EXPECT_THAT(logits({.device = 2, .prefill = 0}),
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
