// Tests of tensor and pipeline parallelism over the shim's NCCL.

#include <gmock/gmock.h>

#include "base/limits.h"
#include "shardfit/shardfit.h"
#include "shim/control.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class NcclOnShim : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_EQ(shim::resources(), 0);
    shim::restart();
  }

  Model load(std::vector<std::string> devices, int tp, int pp = 1,
             const CheckOptions& checks = {}) const {
    return Model(files,
                 {.devices = std::move(devices),
                  .context = 16,
                  .activations = Activations::float32,
                  .tp = tp,
                  .pp = pp},
                 checks);
  }
  static std::vector<float> logits_of(Model& model) {
    std::vector<float> all;
    model.logits(
        std::vector{5, 80, 3, 41}, [&](auto row) { all.insert(all.end(), row.begin(), row.end()); },
        2);
    return all;
  }
  static std::vector<float> logits_of(Model&& model) { return logits_of(model); }
  auto is_right() const {
    return testing::Pointwise(testing::FloatNear(1e-4F), logits_of(load({"cpu"}, 1)));
  }

  const std::vector<std::string> gpus = {"cuda:0", "cuda:1"};
  TinyModel tiny{{.hidden = 32, .ffn = 64, .layers = 2, .vocabulary = 96}};
  std::vector<std::string> warnings;
  ModelFiles files{
      tiny.path(), "", {[this](std::string_view text) { warnings.emplace_back(text); }}};
};

TEST_F(NcclOnShim, AllReducesStayOnTheGpus) {
  Model model = load(gpus, 2, 1, {.checks = false});
  shim::counts() = {};
  EXPECT_THAT(logits_of(model), is_right());
  // Two ranks make three forward calls. Each has one all-reduce for the embedding, and two for each
  // block.
  EXPECT_EQ(shim::counts().nccl_calls, 2 * 3 * 5);
  EXPECT_EQ(shim::counts().downloaded_bytes, 4 * sizeof(float) * 96);
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(NcclOnShim, StagesSendFromGpuToGpu) {
  Model model = load(gpus, 1, 2);
  shim::counts() = {};
  EXPECT_THAT(logits_of(model), is_right());
  EXPECT_EQ(shim::counts().nccl_calls, 2 * 3);
}

TEST_F(NcclOnShim, AGpuAndTheCpuAllReduceThroughTheHost) {
  EXPECT_THAT(logits_of(load({"cuda:1", "cpu"}, 2)), is_right());
  EXPECT_EQ(shim::counts().nccl_calls, 0);
}

TEST_F(NcclOnShim, IfNcclFailsToStartAllReducesGoThroughTheHost) {
  shim::settings().nccl_fails = true;
  EXPECT_THAT(logits_of(load(gpus, 2)), is_right());
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("unhandled system error")));
}

TEST_F(NcclOnShim, WrongAnswersAtLoadOrLaterAreABadLinkThatIsStaged) {
  const std::vector<Recovery> staged = {
      {{Fault::Kind::bad_link, "", "cuda:0", "cuda:1"}, Recovery::Action::stage_through_host}};
  for (const int tp : {1, 2}) {
    for (const bool at_load : {true, false}) {
      shim::settings().nccl_error = at_load ? 0.5F : 0;
      Model model = load(gpus, tp, 2 / tp);
      shim::settings().nccl_error = 0.5F;
      EXPECT_THAT(logits_of(model), is_right());
      EXPECT_EQ(model.recoveries(), staged) << tp << " " << at_load;
    }
  }
}

TEST_F(NcclOnShim, ALaterFailureEndsEveryRank) {
  Model model = load(gpus, 2);
  shim::settings().nccl_fails = true;
  EXPECT_THAT([&] { logits_of(model); },
              ThrowsMessage<IoError>(testing::ContainsRegex("rank .: NCCL has failed")));
}

TEST_F(NcclOnShim, AFailedCallOfEitherGpuLeavesNoRankWaiting) {
  for (int64_t call = 0; call < 60; call += 7) {
    Model model = load(gpus, 2);
    shim::settings().calls_to_failure = call;
    EXPECT_THAT([&] { logits_of(model); }, ThrowsMessage<Error>(HasSubstr("rank ")));
  }
}

}  // namespace
}  // namespace shardfit::test
