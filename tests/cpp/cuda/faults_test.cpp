// Tests of recovery from faults that the shim injects below all of the CUDA code, where real faults
// occur.

#include <gmock/gmock.h>

#include "base/faults.h"
#include "base/limits.h"
#include "shardfit/shardfit.h"
#include "shim/control.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class FaultsOnShim : public testing::Test {
 protected:
  void TearDown() override { shim::restart(); }

  Model load(std::vector<std::string> devices, const CheckOptions& checks = {}) const {
    return Model(files,
                 {.devices = std::move(devices),
                  .device_map = "balanced",
                  .context = 16,
                  .activations = Activations::float32},
                 checks);
  }
  static std::vector<int32_t> answer_of(Model& model) {
    return model.generate(Input::token_ids({5, 9}), {.max_new_tokens = 4}).token_ids;
  }
  std::vector<int32_t> right_answer() const {
    Model alone = load({"cpu"});
    return answer_of(alone);
  }

  TinyModel tiny{{.hidden = 16, .ffn = 32, .layers = 2, .vocabulary = 48}};
  std::vector<std::string> warnings;
  ModelFiles files{
      tiny.path(), "", {[this](std::string_view text) { warnings.emplace_back(text); }}};
};

TEST_F(FaultsOnShim, PeerCopiesThatDeliverNothingGoThroughTheHost) {
  for (const bool at_load : {true, false}) {
    shim::settings().peer_copies_fail = at_load;
    Model model = load({"0", "1"});
    shim::settings().peer_copies_fail = true;
    EXPECT_EQ(answer_of(model), right_answer());
    EXPECT_THAT(model.recoveries(), ElementsAre(Recovery{bad_link("cuda:0", "cuda:1"),
                                                         Recovery::Action::stage_through_host}));
  }
  EXPECT_EQ(shim::resources(), 0);
}

TEST_F(FaultsOnShim, GpusThatMiscomputeAreLeftForTheCpu) {
  const Plan plan = load({"0", "1", "cpu"}).plan();
  shim::settings().gemm_error = 0.5F;
  Model model(files, plan);
  EXPECT_EQ(answer_of(model), right_answer());
  EXPECT_THAT(model.recoveries(),
              ElementsAre(Recovery{miscompute("cuda:0")}, Recovery{miscompute("cuda:1")}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("CUDA_VISIBLE_DEVICES=1 leaves it out")));
  EXPECT_EQ(shim::resources(), 0);
}

TEST_F(FaultsOnShim, AStickyErrorAtAnyCallOfAnAnswerMovesItToTheCpu) {
  for (int64_t call = 0; call < 200; call += 23) {
    {
      Model model = load({"0", "1", "cpu"});
      shim::settings().sticky = true;
      shim::settings().calls_to_failure = call;
      EXPECT_EQ(answer_of(model), right_answer()) << call;
      EXPECT_EQ(model.current_plan().devices.size(), 1);
      EXPECT_THAT(warnings.back(), HasSubstr("restart it with CUDA_VISIBLE_DEVICES="));
    }
    shim::restart();
  }
}

TEST_F(FaultsOnShim, AStickyErrorWithNoCpuInThePlanIsThrown) {
  Model model = load({"0", "1"});
  shim::settings().sticky = true;
  shim::settings().calls_to_failure = 3;
  EXPECT_THAT([&] { answer_of(model); },
              testing::ThrowsMessage<DeviceLostError>(HasSubstr("the plan has no other device")));
}

TEST_F(FaultsOnShim, TheGuardTakesLittleMemoryAndOneLaunchForEachToken) {
  const auto counted = [&](bool checks) {
    Model model = load({"0"}, {.checks = checks});
    const uint64_t extra = shim::allocated_bytes(0) - model.plan().devices[0].total_bytes();
    shim::counts() = {};
    answer_of(model);
    return std::pair(extra, shim::counts().kernels);
  };
  const auto [bytes, kernels] = counted(true);
  EXPECT_LT(bytes, 48 * kKiB);
  EXPECT_EQ(kernels, counted(false).second + 4);
}

}  // namespace
}  // namespace shardfit::test
