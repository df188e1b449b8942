// Tests tensor and pipeline parallelism through the public API, with threads as ranks.

#include <gmock/gmock.h>

#include "base/limits.h"
#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::vector<int32_t> kTokens = {5, 80, 3, 41, 41, 7, 88, 0, 19};

std::vector<float> logits_of(Model& model) {
  std::vector<float> all;
  model.logits(
      kTokens, [&](auto row) { all.insert(all.end(), row.begin(), row.end()); }, 6);
  return all;
}

PlacementOptions on(const std::string& device, int tp, int pp = 1) {
  return {.devices = {device},
          .context = 16,
          .activations = Activations::float32,
          .threads = 4,
          .tp = tp,
          .pp = pp};
}

auto matches_one_rank(const ModelFiles& files) {
  Model alone(files, on("cpu", 1));
  return testing::Pointwise(testing::FloatNear(1e-4F), logits_of(alone));
}

TEST(Ranks, EqualOneRankOnEveryMeshAndAfterEachDispatch) {
  for (const int64_t experts : {0, 3}) {
    const TinyModel tiny({.hidden = 24,
                          .ffn = 70,
                          .layers = 3,
                          .vocabulary = 90,
                          .tied = true,
                          .biases = experts == 0,
                          .experts = experts});
    const ModelFiles files(tiny.path());
    const auto matches = matches_one_rank(files);
    Model model(files, on("cpu", 2));
    for (const auto& [tp, pp] : {std::pair(2, 1), {5, 1}, {1, 3}, {3, 2}}) {
      for (const char* device : {"cpu", "reference"}) {
        model.dispatch(Plan::from_json(files.plan(on(device, tp, pp)).to_json()));
        EXPECT_THAT(logits_of(model), matches) << device << " " << tp << " " << pp;
      }
    }
  }
}

TEST(Ranks, OutliveABadInputAndACallbackThatThrows) {
  const TinyModel tiny;
  const ModelFiles files(tiny.path());
  Model model(files, on("cpu", 3));
  EXPECT_THROW(model.generate(Input::token_ids({256})), InputError);
  EXPECT_THROW(model.logits(kTokens, [](auto /*row*/) { throw std::range_error(""); }),
               std::range_error);
  EXPECT_THAT(logits_of(model), matches_one_rank(files));
}

TEST(Ranks, AllEndWhenTheLoadIsCancelled) {
  const TinyModel tiny;
  const Reporter impatient{.progress = [](const Progress&) { throw std::range_error(""); }};
  EXPECT_THROW(Model(ModelFiles(tiny.path(), "", impatient), on("cpu", 4)), std::range_error);
}

TEST(Ranks, TheErrorOfOneIsThrownByEveryLaterCall) {
  const TinyModel tiny;
  const ModelFiles files(tiny.path());
  PlacementOptions options = on("cpu", 1, 2);
  options.devices.clear();
  options.max_memory = {{"cpu:0", kMiB}, {"cpu:1", 100 * kKiB}};
  Model model(files, options);
  ASSERT_TRUE(model.plan().ranks[0].streamed.empty());
  fs::resize_file(tiny.path() / "model.safetensors", 100);
  for (int call = 0; call < 2; ++call) {
    EXPECT_THAT([&] { logits_of(model); }, ThrowsMessage<Error>(HasSubstr("rank 1: ")));
  }
}

TEST(Job, WithoutALauncherIsOneProcess) {
  Job job;
  EXPECT_EQ(job.rank(), 0);
  EXPECT_EQ(job.size(), 1);
  EXPECT_EQ(job.end(3), 3);
}

}  // namespace
}  // namespace shardfit::test
