// Tests the sampler, stop strings and generation settings.

#include <cmath>
#include <limits>

#include "device/cpu/isa.h"
#include "engine/generation_settings.h"
#include "engine/stop_strings.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

constexpr float kMasked = -std::numeric_limits<float>::infinity();

std::vector<double> frequencies(const std::vector<float>& scores, const Sampling& sampling,
                                const std::vector<TokenId>& history = {}) {
  constexpr int kDraws = 10'000;
  Sampler sampler(cpu::choose_kernels({}), std::ssize(scores));
  std::mt19937_64 random(1);
  std::vector<double> counts(scores.size());
  for (int draw = 0; draw < kDraws; ++draw) {
    std::vector<float> changed = scores;
    ++counts[sampler.sample(changed, sampling, history, draw_uniform(random))];
  }
  for (double& count : counts) count /= kDraws;
  return counts;
}

auto near(const std::vector<double>& expected) {
  return Pointwise(DoubleNear(0.02), expected);  // Four standard errors.
}

TEST(Sampler, TinyTemperaturesPickTheBest) {
  for (const double temperature : {0.0, 1e-5, 1e-40, 1e-320}) {
    EXPECT_THAT(frequencies({3, 11, kMasked}, {.temperature = temperature}), ElementsAre(0, 1, 0));
  }
  EXPECT_THAT(frequencies({3, 11, kMasked}, {.temperature = 1e300}), near({0.5, 0.5, 0}));
}

TEST(Sampler, FiltersApplyInOrder) {
  const std::vector<float> scores = {std::log(0.1F), std::log(0.4F), std::log(0.2F),
                                     std::log(0.3F)};
  EXPECT_THAT(frequencies(scores, {.temperature = 1}), near({0.1, 0.4, 0.2, 0.3}));
  EXPECT_THAT(frequencies(scores, {.temperature = 0.5}),
              near({1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0}));
  EXPECT_THAT(frequencies(scores, {.temperature = 1, .top_k = 2}), near({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(frequencies(scores, {.temperature = 1, .top_p = 0.75}),
              near({0, 4 / 9.0, 2 / 9.0, 3 / 9.0}));
  EXPECT_THAT(frequencies(scores, {.temperature = 1, .top_k = 3, .top_p = 0.75}),
              near({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(frequencies(scores, {.temperature = 1, .min_p = 0.6}),
              near({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(frequencies(scores, {.temperature = 1, .top_p = 0}), ElementsAre(0, 1, 0, 0));
}

TEST(Sampler, PenalizesEachSeenTokenOnceAndTowardsLessLikely) {
  EXPECT_THAT(frequencies({4, 1.5}, {.repetition_penalty = 2}, {0, 0, 0}), ElementsAre(1, 0));
  EXPECT_THAT(frequencies({4, 2.5}, {.repetition_penalty = 2}, {0}), ElementsAre(0, 1));
  EXPECT_THAT(frequencies({-1, -1.5}, {.repetition_penalty = 2}, {0}), ElementsAre(0, 1));
}

std::vector<std::string> released(const std::vector<std::string>& stops,
                                  const std::vector<std::string>& pieces) {
  StopStrings matcher(stops);
  std::vector<std::string> texts;
  texts.reserve(pieces.size() + 1);
  for (const std::string& piece : pieces) texts.push_back(matcher.push(piece));
  texts.push_back(matcher.finish());
  return texts;
}

TEST(StopStrings, HoldBackWhatMayBecomeAStop) {
  EXPECT_THAT(released({"END"}, {"ok E", "N", "D!"}), ElementsAre("ok ", "", "", ""));
  EXPECT_THAT(released({"END"}, {"ok E", "N"}), ElementsAre("ok ", "", "EN"));
  EXPECT_THAT(released({"aab"}, {"a", "a", "a", "b", "c"}), ElementsAre("", "", "a", "", "", ""));
  EXPECT_THAT(released({"cd", "b"}, {"abcd"}), ElementsAre("a", ""));
}

GenerationSettings settings_of(const std::string& generation_config,
                               const GenerationOptions& options = {},
                               const Reporter& reporter = {}) {
  const Json given = Json::parse(generation_config, "");
  const Json config = Json::Object{{"eos_token_id", 2}};
  return resolve(options, read_generation_defaults({given, "generation_config.json"},
                                                   {config, "config.json"}, reporter));
}

TEST(GenerationSettings, FlagsOverrideTheModelsDefaults) {
  EXPECT_EQ(settings_of(R"({"temperature": 0.6})").sampling.temperature, 0);
  EXPECT_EQ(settings_of(R"({"do_sample": true})").sampling.temperature, 1);
  EXPECT_EQ(settings_of(R"({"do_sample": true})").sampling.top_k, 50);
  const Sampling mixed =
      settings_of(R"({"do_sample": true, "temperature": 0.6, "top_k": 20})", {.temperature = 0.9})
          .sampling;
  EXPECT_EQ(mixed.temperature, 0.9);
  EXPECT_EQ(mixed.top_k, 20);
  EXPECT_THAT(settings_of("{}").eos, ElementsAre(2));
  EXPECT_THAT(settings_of(R"({"eos_token_id": [2, 7]})").eos, ElementsAre(2, 7));
  EXPECT_THAT(settings_of(R"({"eos_token_id": [2, 7]})", {.ignore_eos = true}).eos, ElementsAre());
}

TEST(GenerationSettings, RefusesBadValuesAndWarnsOfUnappliedOnes) {
  EXPECT_THAT(test::error_of([] { settings_of("{}", {.temperature = -1}); }),
              testing::HasSubstr("--temperature"));
  EXPECT_THROW(settings_of("{}", {.top_p = std::nan("")}), InputError);
  EXPECT_THROW(settings_of("{}", {.stop = {""}}), InputError);
  EXPECT_THROW(settings_of(R"({"repetition_penalty": 0})"), InputError);
  std::string warning;
  settings_of(R"({"num_beams": 4, "typical_p": 1.0})", {},
              {.warn = [&](std::string_view text) { warning += text; }});
  EXPECT_EQ(warning, "generation_config.json sets num_beams, which is not applied");
}

}  // namespace
}  // namespace shardfit
