// Tests that recovery from the faults of `SHARDFIT_FAULT` does not change a model's output.

#include <gmock/gmock.h>

#include <cstdlib>

#include "base/faults.h"
#include "base/limits.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

const TinyShape kSmall{.hidden = 16, .ffn = 32, .layers = 3, .vocabulary = 60};
const GenerationOptions kSampled{
    .max_new_tokens = 8, .temperature = 1, .repetition_penalty = 1.2, .seed = 3};

class FaultInjection : public testing::Test {
 protected:
  void TearDown() override { set_fault_script(""); }

  static void set_fault_script(const std::string& script) {
    ::setenv("SHARDFIT_FAULT", script.c_str(), 1);
  }

  static PlacementOptions on(const std::string& kind, int tp = 1) {
    return {.devices = {kind + ":0", kind + ":1"},
            .device_map = tp == 1 ? "balanced" : "auto",
            .context = 40,
            .batch = 3,
            .activations = Activations::float32,
            .threads = 2,
            .tp = tp};
  }

  static std::vector<std::vector<int32_t>> answers_of(Model& model) {
    const std::vector<Input> inputs = {Input::token_ids({5}), Input::token_ids({1, 2, 3, 4, 5}),
                                       Input::token_ids(std::vector<int32_t>(20, 7)),
                                       Input::token_ids({9, 8})};
    std::vector<std::vector<int32_t>> answers;
    for (Generation& done : model.generate_batch(inputs, kSampled)) {
      answers.push_back(std::move(done.token_ids));
    }
    return answers;
  }
  static std::vector<std::vector<int32_t>> answers_of(Model&& model) { return answers_of(model); }

  TinyModel tiny{kSmall};
  ModelFiles files{tiny.path()};
};

TEST_F(FaultInjection, ChangeNoSampledTokenOnAsynchronousDevicesOrRanks) {
  const auto expected = answers_of(Model(files, on("cpu")));
  for (const int tp : {1, 2}) {
    for (const std::string fault : {"stale,from=reference:0,to=reference:1",
                                    "miscompute,device=reference:0", "lost,device=reference:1"}) {
      for (const char* after : {"0", "7"}) {
        set_fault_script("kind=" + fault + ",after_tokens=" + after);
        Model model(files, on("reference", tp));
        EXPECT_EQ(answers_of(model), expected) << fault << " " << after << " " << tp;
        EXPECT_EQ(model.recoveries().size(), 1);
      }
    }
  }
}

TEST_F(FaultInjection, ACacheThatDependsOnTheLengthIsRebuiltAsItWas) {
  TinyShape shape = kSmall;
  shape.more_config = {{"max_position_embeddings", 4},
                       {"rope_scaling", Json::Object{{"rope_type", "dynamic"}, {"factor", 8.0}}}};
  const TinyModel dynamic(shape);
  const auto logits = [&] {
    std::vector<float> all;
    Model(ModelFiles(dynamic.path()), on("cpu"))
        .logits(
            std::vector<int32_t>{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8},
            [&](auto row) { all.insert(all.end(), row.begin(), row.end()); }, 6);
    return all;
  };
  const std::vector<float> scored = logits();
  const auto expected = answers_of(Model(ModelFiles(dynamic.path()), on("cpu")));
  for (const std::string after : {"3", "9", "16"}) {
    set_fault_script("kind=lost,device=cpu:0,after_tokens=" + after);
    EXPECT_THAT(logits(), testing::Pointwise(testing::FloatNear(1e-5F), scored)) << after;
    EXPECT_EQ(answers_of(Model(ModelFiles(dynamic.path()), on("cpu"))), expected) << after;
  }
}

TEST_F(FaultInjection, RowsWaitTheirTurnWhereTheDeviceThatIsLeftHasRoomForFewer) {
  PlacementOptions options = on("cpu");
  options.context = 400;
  const auto expected = answers_of(Model(files, options));
  options.max_memory = {{"cpu:0", 120'000}, {"cpu:1", kMiB}};
  options.device_map = "auto";
  set_fault_script("kind=lost,device=cpu:1,after_tokens=6");
  Model model(files, options);
  EXPECT_EQ(answers_of(model), expected);
  EXPECT_EQ(model.plan().kv_tokens, 3 * 400);
  EXPECT_LT(model.current_plan().kv_tokens, 2 * 400);
}

TEST_F(FaultInjection, UnloadingForgetsEveryFault) {
  set_fault_script("kind=miscompute,device=cpu:1");
  Model model(files, on("cpu"));
  EXPECT_THAT(model.recoveries(), ElementsAre(Recovery{miscompute("cpu:1")}));
  EXPECT_EQ(model.current_plan().devices.size(), 1);
  model.dispatch(model.current_plan());
  EXPECT_THAT(model.recoveries(), IsEmpty());

  Model other(files, on("cpu"));
  other.unload();
  EXPECT_THAT(other.recoveries(), IsEmpty());
  set_fault_script("");
  other.dispatch(other.plan());
  EXPECT_THAT(other.generate(Input::token_ids({1}), kSampled).recoveries, IsEmpty());
  EXPECT_EQ(other.current_plan().devices.size(), 2);
}

TEST_F(FaultInjection, AFaultThatACallbackThrowsIsNotTakenForTheModelsOwn) {
  Model model(files, on("cpu"));
  const auto on_row = [](auto /*row*/) { throw FaultError("theirs", {miscompute("cpu:1")}); };
  EXPECT_THROW(model.logits(std::vector{1, 2}, on_row), FaultError);
  EXPECT_THAT(model.recoveries(), IsEmpty());
}

}  // namespace
}  // namespace shardfit::test
