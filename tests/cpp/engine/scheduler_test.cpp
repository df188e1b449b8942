// Tests the scheduler on a fake runner, whose next token is a hash of the slot's cached tokens.
#include "engine/scheduler.h"

#include <cmath>
#include <numeric>
#include <random>

#include "device/cpu/isa.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Le;
using Tokens = std::vector<TokenId>;

constexpr int64_t kFakeVocabulary = 101;
constexpr int64_t kFakeContext = 128;
/// The logits after this token are NaN.
constexpr TokenId kNanToken = 100;

TokenId next_after(std::span<const TokenId> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), 1,
                         [](int hash, TokenId token) { return (hash * 7 + token + 1) % 97; });
}

Tokens expected_answer(Tokens tokens, int64_t count) {
  for (int64_t i = 0; i < count; ++i) tokens.push_back(next_after(tokens));
  return {tokens.end() - count, tokens.end()};
}

Tokens prompt_of(int64_t length, TokenId first = 0) {
  Tokens tokens(length);
  for (int64_t i = 0; i < length; ++i) tokens[i] = static_cast<TokenId>((first + i) % kNanToken);
  return tokens;
}

class FakeRunner final : public Runner {
 public:
  /// `calls` gets the number of tokens of each forward call.
  FakeRunner(const RuntimeConfig& runtime_config, std::vector<int64_t>& calls)
      : config_(runtime_config), kv_pool_(runtime_config), calls_(calls) {
    model_.config.vocabulary = kFakeVocabulary;
  }

  const Graph& model() const override { return model_; }
  const RuntimeConfig& runtime_config() const override { return config_; }
  KvPool& kv_pool() override { return kv_pool_; }

  /// The substitute weights are wrong after every fifth token id.
  void forward_with(WeightSet weights, std::span<const BatchToken> tokens) override {
    if (weights == WeightSet::exact) calls_.push_back(std::ssize(tokens));
    outputs_.clear();
    for (const BatchToken& token : tokens) {
      ASSERT_EQ(token.position, kv_pool_.length(token.slot));
      ASSERT_TRUE(kv_pool_.reserve(token.slot, token.position + 1));
      kv_pool_.append(token.slot, token.id, true);
      if (!token.wants_logits) continue;
      std::vector<float>& row = outputs_.emplace_back(kFakeVocabulary);
      const bool errs = weights == WeightSet::substitute && token.id % 5 == 0;
      row[next_after(kv_pool_.tokens(token.slot)) + (errs ? 1 : 0)] =
          token.id == kNanToken ? NAN : 9;
    }
  }
  std::span<float> logits(int64_t output) override { return outputs_.at(output); }
  void check_weights() const override { throw InputError("a weight is NaN"); }

  void read_hidden_states(Range /*outputs*/, std::span<float> /*to*/) override {
    throw std::logic_error("this runner has no hidden states");
  }
  bool can_sample() const override { return false; }
  SampleResult sample(int64_t /*output*/, const Sampling& /*sampling*/,
                      std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
    throw std::logic_error("this runner cannot pick");
  }
  std::vector<BlockOutput> take_trace() override { return {}; }
  uint64_t scan_weights() override { return 0; }
  uint64_t disk_bytes() override { return 0; }

 private:
  Graph model_;
  RuntimeConfig config_;
  KvPool kv_pool_;
  std::vector<int64_t>& calls_;
  std::vector<std::vector<float>> outputs_;
};

/// A scheduler with its fake model, and the outcome of each request.
class FakeEngine final : public ModelLoader {
 public:
  struct Outcome {
    std::optional<Generation> generation;
    int64_t cached = -1;
    std::string error;
    bool is_paused = false;
    bool is_cancelled = false;
  };

  FakeEngine(int64_t batch, int64_t chunk_tokens, int64_t kv_tokens = 0,
             std::optional<SpeculationPlan> speculation = std::nullopt,
             int64_t context = kFakeContext)
      : config_{.context = context,
                .batch = batch,
                .chunk_tokens = chunk_tokens,
                .logit_rows = chunk_tokens,
                .kv_tokens = kv_tokens,
                .max_draft_tokens = 8},
        speculation_(std::move(speculation)),
        supervisor_(*this, plan({}, {}), {&cpu::choose_kernels({})}, false),
        scheduler_({supervisor_}, nullptr) {}

  Scheduler& scheduler() { return scheduler_; }
  const std::vector<int64_t>& calls() const { return calls_; }

  Outcome& admit(const Tokens& prompt, int64_t count, const Tokens& eos = {}) {
    Outcome& outcome = *outcomes_.emplace_back(std::make_unique<Outcome>());
    scheduler_.admit(
        {.prompt = prompt,
         .settings = {.sampling = {.temperature = 0}, .eos = eos, .max_new_tokens = count},
         .on_done = [&](Generation done) { outcome.generation = std::move(done); },
         .on_start = [&](int64_t cached) { outcome.cached = cached; },
         .is_cancelled = [&] { return outcome.is_cancelled; },
         .is_paused = [&] { return outcome.is_paused; },
         .on_error = [&](const Error& error) { outcome.error = error.what(); }});
    return outcome;
  }
  void finish() {
    while (scheduler_.running() > 0) scheduler_.step();
  }

  const Reporter& reporter() const override { return reporter_; }
  bool is_multi_process() const override { return false; }
  ExecutionPlan plan(const PlacementOptions& /*options*/, const Workload& /*workload*/) override {
    ExecutionPlan fixed;
    fixed.report.context = config_.context;
    fixed.report.speculation = speculation_;
    return fixed;
  }
  ExecutionPlan resolve(const Plan& report) override { return {.report = report}; }
  std::vector<File> open_shards() override { return {}; }
  std::unique_ptr<Runner> load(const ExecutionPlan& /*plan*/, const RuntimeEnv& /*env*/) override {
    return std::make_unique<FakeRunner>(config_, calls_);
  }

 private:
  Reporter reporter_;
  RuntimeConfig config_;
  std::optional<SpeculationPlan> speculation_;
  std::vector<int64_t> calls_;
  std::vector<std::unique_ptr<Outcome>> outcomes_;
  Supervisor supervisor_;
  Scheduler scheduler_;
};

Tokens answer_of(const FakeEngine::Outcome& outcome) {
  return outcome.generation ? outcome.generation->token_ids : Tokens();
}

TEST(Scheduler, PrefillsInChunksAndThenDecodes) {
  FakeEngine engine(1, 8);
  const auto& outcome = engine.admit(prompt_of(20), 3);
  engine.finish();
  EXPECT_THAT(engine.calls(), ElementsAre(8, 8, 4, 1, 1));
  EXPECT_EQ(answer_of(outcome), expected_answer(prompt_of(20), 3));
}

TEST(Scheduler, ANewPromptDoesNotHoldUpADecodingRequest) {
  FakeEngine engine(2, 8);
  const auto& first = engine.admit(prompt_of(2), 3);
  engine.scheduler().step();
  const auto& second = engine.admit(prompt_of(30, 50), 1);
  EXPECT_FALSE(engine.scheduler().has_room());
  engine.scheduler().step();
  engine.scheduler().step();
  EXPECT_TRUE(first.generation && !second.generation);
  engine.finish();
  EXPECT_THAT(engine.calls(), ElementsAre(2, 8, 8, 8, 8));
}

TEST(Scheduler, AShortRequestPassesALongPromptThatCameFirst) {
  FakeEngine engine(2, 8);
  const auto& first = engine.admit(prompt_of(100), 1);
  engine.scheduler().step();
  const auto& second = engine.admit(prompt_of(4, 50), 2);
  engine.scheduler().step();
  engine.scheduler().step();
  EXPECT_TRUE(second.generation && !first.generation);
}

TEST(Scheduler, AShortRequestWaitsLittleNearTheEndOfALongPrompt) {
  FakeEngine engine(2, 512, 0, std::nullopt, 4096);
  const auto& first = engine.admit(prompt_of(2600), 1);
  for (int step = 0; step < 5; ++step) engine.scheduler().step();
  const auto& second = engine.admit(prompt_of(4, 50), 1);
  engine.scheduler().step();
  EXPECT_TRUE(second.generation && !first.generation);
  EXPECT_EQ(engine.calls(), (std::vector<int64_t>{512, 512, 512, 512, 256, 4 + 96}));
}

TEST(Scheduler, AFullPoolPreemptsTheNewestRequest) {
  FakeEngine engine(2, 128, kFakeContext);
  const auto& first = engine.admit(prompt_of(10), 100);
  const auto& second = engine.admit(prompt_of(10, 50), 90);
  while (!first.generation) engine.scheduler().step();
  EXPECT_EQ(engine.calls().size(), 100);
  EXPECT_FALSE(second.generation);
  engine.finish();
  EXPECT_EQ(answer_of(second), expected_answer(prompt_of(10, 50), 90));
}

TEST(Scheduler, DraftsAsMuchAsTheCostsJustify) {
  const auto calls_with = [](double draft_cost) {
    FakeEngine engine(1, 16, 0, SpeculationPlan{DraftMethod::substitute, draft_cost, 0.01});
    const auto& outcome = engine.admit(prompt_of(4), 100);
    engine.finish();
    EXPECT_EQ(answer_of(outcome), expected_answer(prompt_of(4), 100));
    return engine.calls().size();
  };
  EXPECT_LT(calls_with(0.02), 40);
  EXPECT_EQ(calls_with(1), 100);
}

TEST(Scheduler, EndsAtTheEosOrAtTheEndOfTheContext) {
  FakeEngine engine(2, 64);
  const Tokens start = expected_answer(prompt_of(4), 2);
  const auto& stopped = engine.admit(prompt_of(4), 50, {start.back()});
  const auto& full = engine.admit(prompt_of(kFakeContext - 3, 9), 50);
  engine.finish();
  EXPECT_EQ(answer_of(stopped), start);
  EXPECT_EQ(stopped.generation.value().finish_reason, FinishReason::stop);
  EXPECT_EQ(answer_of(full).size(), 3);
  EXPECT_EQ(full.generation.value().finish_reason, FinishReason::length);
}

TEST(Scheduler, AConversationFindsItsCacheAfterAnotherHasRun) {
  FakeEngine engine(2, 64);
  Tokens conversation = prompt_of(20);
  const auto& first = engine.admit(conversation, 5);
  engine.finish();
  engine.admit(prompt_of(20, 40), 5);
  engine.finish();
  std::ranges::copy(answer_of(first), std::back_inserter(conversation));
  conversation.push_back(1);
  const auto& second = engine.admit(conversation, 4);
  engine.finish();
  EXPECT_EQ(second.cached, 24);  // The answer's last token was never fed.
  EXPECT_EQ(answer_of(second), expected_answer(conversation, 4));
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  FakeEngine engine(2, 128);
  Tokens other = prompt_of(70);
  other.back() = 0;
  engine.admit(prompt_of(70), 2);
  const auto& second = engine.admit(other, 2);
  engine.finish();
  EXPECT_EQ(second.cached, 4 * kPageTokens);
  EXPECT_EQ(answer_of(second), expected_answer(other, 2));
}

TEST(Scheduler, ACancelledRequestEndsInSilence) {
  FakeEngine engine(1, 8);
  auto& outcome = engine.admit(prompt_of(4), 50);
  engine.scheduler().step();
  outcome.is_cancelled = true;
  engine.scheduler().step();
  EXPECT_TRUE(engine.scheduler().idle());
  EXPECT_FALSE(outcome.generation);
  EXPECT_EQ(engine.calls().size(), 1);
}

TEST(Scheduler, APausedRequestLeavesItsPlaceAndLaterGivesTheSameAnswer) {
  FakeEngine engine(1, 8);
  auto& paused = engine.admit(prompt_of(4), 9);
  paused.is_paused = true;
  engine.scheduler().step();
  EXPECT_TRUE(engine.scheduler().has_room() && !engine.scheduler().idle());
  engine.admit(prompt_of(6, 30), 3);
  engine.finish();
  paused.is_paused = false;
  engine.scheduler().step();
  engine.finish();
  EXPECT_EQ(answer_of(paused), expected_answer(prompt_of(4), 9));
}

TEST(Scheduler, LogitsThatAreNotFiniteFailOnlyTheirOwnRequest) {
  FakeEngine engine(3, 16);
  const auto& healthy = engine.admit(prompt_of(5), 6);
  const auto& first = engine.admit({1, kNanToken}, 6);
  const auto& second = engine.admit({2, kNanToken}, 6);
  engine.finish();
  EXPECT_EQ(answer_of(healthy), expected_answer(prompt_of(5), 6));
  EXPECT_THAT(first.error, testing::HasSubstr("a weight is NaN"));
  EXPECT_THAT(second.error, testing::HasSubstr("an earlier input"));
}

TEST(Scheduler, AnyMixOfRequestsGivesTheAnswersThatEachGetsAlone) {
  for (uint32_t seed = 1; seed <= 90; ++seed) {
    std::minstd_rand random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const int64_t chunk_tokens = 4 + below(40);
    const std::array<std::optional<SpeculationPlan>, 3> drafters = {
        std::nullopt, SpeculationPlan{DraftMethod::ngram},
        SpeculationPlan{DraftMethod::substitute, 0.05, 0.02}};
    const int64_t batch = 1 + below(4);
    FakeEngine engine(batch, chunk_tokens, below(300), drafters[seed % 3]);
    std::vector<std::pair<FakeEngine::Outcome*, Tokens>> asked;
    while (asked.size() < 12 || !engine.scheduler().idle()) {
      if (asked.size() < 12 && engine.scheduler().has_room() && below(2) == 0) {
        Tokens prompt = prompt_of(1 + below(90), static_cast<TokenId>(below(2)));
        prompt.push_back(static_cast<TokenId>(below(5)));
        const int64_t count = 1 + below(20);
        asked.emplace_back(&engine.admit(prompt, count), expected_answer(prompt, count));
      }
      for (const auto& [outcome, expected] : asked) outcome->is_paused = below(8) == 0;
      engine.scheduler().step();
    }
    for (const auto& [outcome, expected] : asked) EXPECT_EQ(answer_of(*outcome), expected) << seed;
    EXPECT_THAT(engine.calls(), Each(Le(chunk_tokens)));
  }
}

}  // namespace
}  // namespace shardfit
