// Tests the public `Model` class on tiny random models.

#include "shardfit/shardfit.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::HasSubstr;

Input tokens(int count, int variety = 0, int shared = 0) {
  std::vector<int32_t> ids(count);
  for (int i = 0; i < count; ++i) ids[i] = (i * 7 + (i < shared ? 0 : variety)) % 256;
  return Input::token_ids(ids);
}

const PlacementOptions kExact{.context = 80, .activations = Activations::float32};
const GenerationOptions kShort{.max_new_tokens = 12};

TEST(Model, PlanningLoadingAndFreeingFiveTimesGivesFiveEqualPlans) {
  const TinyModel folder;
  const std::string first = ModelFiles(folder.path()).plan().to_json();
  for (int round = 0; round < 5; ++round) {
    Model model{ModelFiles(folder.path())};
    EXPECT_EQ(model.generate(tokens(3), kShort).token_ids.size(), 12);
    EXPECT_EQ(model.plan().to_json(), first);
  }
}

TEST(Model, QuantizingOnLoadChangesNeitherALaterPlanNorALaterModel) {
  const TinyModel folder;
  const ModelFiles files(folder.path());
  const std::string plan = files.plan().to_json();
  Model model(files, kExact);
  const std::vector<int32_t> expected = model.generate(tokens(20), kShort).token_ids;

  model.dispatch(files.plan(
      {.activations = Activations::checkpoint, .quantize = "FP8_BLOCK", .quantize_head = "W2A16"}));
  EXPECT_NE(model.generate(tokens(20), kShort).token_ids, expected);
  EXPECT_EQ(files.plan().to_json(), plan);
  EXPECT_EQ(ModelFiles(folder.path()).plan().to_json(), plan);
  model.dispatch(files.plan(kExact));
  EXPECT_EQ(model.generate(tokens(20), kShort).token_ids, expected);
}

TEST(Model, AnswersTheSameAfterEachDispatch) {
  const TinyModel folder;
  const ModelFiles files(folder.path());
  Model model(files, kExact);
  const std::vector<int32_t> expected = model.generate(tokens(20), kShort).token_ids;
  for (const uint64_t budget : {500'000, 150'000}) {
    PlacementOptions options = kExact;
    options.max_memory = {{"cpu:0", budget}, {"cpu:1", budget}};
    model.dispatch(Plan::from_json(files.plan(options).to_json()));
    EXPECT_EQ(model.plan().offloaded_bytes > 0, budget == 150'000);
    EXPECT_EQ(model.generate(tokens(20), kShort).token_ids, expected);
  }
  model.unload();
  EXPECT_THAT(error_of<Error>([&] { model.generate(tokens(1)); }), HasSubstr("not loaded"));
  model.dispatch(model.plan());
  EXPECT_EQ(model.generate(tokens(20), kShort).token_ids, expected);
}

TEST(Model, ARefusedPlanLeavesItLoaded) {
  const TinyModel folder;
  const ModelFiles files(folder.path());
  Model model(files, kExact);
  EXPECT_THROW(model.dispatch(files.plan({.max_memory = {{"cpu", 100}}})), DoesNotFitError);
  EXPECT_THROW(model.dispatch(files.plan({.max_memory = {{"0", 1 << 30}}})), InputError);
  EXPECT_THAT(error_of([&] { model.dispatch(ModelFiles(TinyModel({.ffn = 64}).path()).plan()); }),
              HasSubstr("another model"));
  Plan edited = model.plan();
  edited.devices[0].budget_bytes = 1000;
  EXPECT_THROW(model.dispatch(edited), DoesNotFitError);
  EXPECT_EQ(model.generate(tokens(2), kShort).token_ids.size(), 12);
}

TEST(Model, BatchesAndReusedPrefixesEqualColdRunsAlone) {
  const Json dynamic = Json::Object{{"type", "dynamic"}, {"factor", 4}};
  for (const Json::Object& config :
       {Json::Object{}, Json::Object{{"model_type", "mistral"}, {"sliding_window", 8}},
        Json::Object{{"max_position_embeddings", 24}, {"rope_scaling", dynamic}}}) {
    const TinyModel folder({.more_config = config});
    const ModelFiles files(folder.path());
    const std::vector<Input> inputs = {tokens(70),   tokens(1, 1),      tokens(40, 2, 20),
                                       tokens(5, 3), tokens(40, 4, 35), tokens(40, 4, 35),
                                       tokens(20),   tokens(50, 5, 33)};
    PlacementOptions options = kExact;
    options.batch = 3;
    for (const GenerationOptions& generation :
         {kShort, {.max_new_tokens = 12, .temperature = 1, .seed = 5}}) {
      const std::vector<Generation> together =
          Model(files, options).generate_batch(inputs, generation);
      ASSERT_EQ(together.size(), inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) {
        EXPECT_EQ(together[i].token_ids,
                  Model(files, kExact).generate(inputs[i], generation).token_ids)
            << i;
      }
    }
  }
}

TEST(Model, ACallbackThatThrowsCancelsOnlyItsCall) {
  const TinyModel folder;
  Model model(ModelFiles(folder.path()),
              {.context = 80, .batch = 2, .activations = Activations::float32});
  const std::vector<Input> inputs = {tokens(75), tokens(4, 1)};
  const std::vector<int32_t> expected = model.generate(inputs[1], kShort).token_ids;
  EXPECT_THROW(model.generate_each(inputs, kShort,
                                   [](const Generation&) { throw std::range_error("enough"); }),
               std::range_error);
  EXPECT_EQ(model.generate(inputs[1], kShort).token_ids, expected);
}

TEST(Model, StopsAtTheEndOfTheContext) {
  const TinyModel folder;
  Model model(ModelFiles(folder.path()), kExact);
  const Generation generation = model.generate(tokens(77));
  EXPECT_EQ(generation.token_ids.size(), 3);
  EXPECT_EQ(generation.finish_reason, FinishReason::length);
  EXPECT_THAT(model.generate(tokens(3), {.max_new_tokens = 0}).token_ids, testing::IsEmpty());
  EXPECT_THAT(error_of([&] { model.generate(tokens(80)); }),
              HasSubstr("80 tokens, which leaves no room"));
}

}  // namespace
}  // namespace shardfit::test
