#include <gmock/gmock.h>

#include "base/file.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

const std::vector<int32_t> kSong = {1, 9, 4, 4, 30, 7, 22, 9, 15, 2, 11, 5};

fs::path write_rows(const ScratchFolder& scratch) {
  const Json song = Json::Object{{"input_ids", Json::array_of(kSong)}};
  return scratch.write("rows.jsonl", song.dump() + "\n{\"input_ids\": [3, 8]}\n");
}

TEST(Training, OneProcessLoadsCompressesDispatchesTunesAndGenerates) {
  const TinyModel tiny({.layers = 2, .vocabulary = 32});
  const ScratchFolder scratch;
  const ModelFiles original(tiny.path());
  const auto sings = [](Model& model) {
    const Generation found =
        model.generate(Input::token_ids({kSong[0]}), {.max_new_tokens = std::ssize(kSong) - 1});
    return std::ranges::equal(found.token_ids, std::span(kSong).subspan(1));
  };
  Model loaded(original, {.devices = {"cpu"}, .context = 16});
  EXPECT_FALSE(sings(loaded));

  original.compress({.output = scratch.path() / "small", .scheme = "W4A16", .group_size = 32});
  const ModelFiles small(scratch.path() / "small");
  PlacementOptions split{.devices = {"cpu:0", "cpu:1"}, .device_map = "balanced", .context = 16};
  Model model(small, split);
  EXPECT_FALSE(sings(model));

  const FinetuneListener listener{.on_plan = [&](const Plan& plan) {
    EXPECT_EQ(plan.placements, model.plan().placements);
    EXPECT_NE(plan.placements.front().stored, plan.placements.back().stored);
  }};
  const FinetuneReport report = small.finetune({.dataset = write_rows(scratch),
                                                .output = scratch.path() / "adapter",
                                                .steps = 60,
                                                .learning_rate = 3e-3},
                                               model.plan(), listener);
  split.adapter = report.adapter;
  model.dispatch(small.plan(split));
  EXPECT_TRUE(sings(model));
}

// The `reference` device has asynchronous queues, so this test catches a missing wait between
// devices or streaming slots.
TEST(Training, MoeLossIsTheSameForEveryPlacement) {
  const TinyModel tiny(
      {.hidden = 24, .ffn = 18, .layers = 2, .vocabulary = 33, .tied = true, .experts = 3});
  const ScratchFolder scratch;
  const ModelFiles files(tiny.path());
  for (const bool full : {false, true}) {
    const auto steps = [&](PlacementOptions placement, bool recompute) {
      placement.batch = 2;
      placement.activations = Activations::float32;
      std::vector<double> figures;
      const auto record = [&](const TrainingStep& step) {
        figures.insert(figures.end(), {step.loss, step.grad_norm});
      };
      files.finetune({.dataset = write_rows(scratch),
                      .output = scratch.path() / (full ? "model" : "adapter"),
                      .full = full,
                      .steps = 3,
                      .learning_rate = 1e-3,
                      .recompute = recompute,
                      .overwrite = true},
                     placement, {.on_step = record});
      return figures;
    };
    const std::vector<double> expected = steps({}, false);
    EXPECT_LT(expected[4], expected[0]);
    const fs::path map = scratch.write(
        "map.json",
        R"({"": "reference:0", "model.layers.0": "disk", "model.layers.1": "reference:1"})");
    EXPECT_THAT(steps({.device_map = map}, true), Pointwise(DoubleNear(1e-4), expected));
    EXPECT_THAT(steps({.threads = 3}, true), Pointwise(DoubleNear(1e-4), expected));
  }
}

}  // namespace
}  // namespace shardfit::test
