#include "engine/bench.h"

#include <algorithm>
#include <chrono>
#include <random>

#include "base/error.h"
#include "base/limits.h"
#include "engine/scheduler.h"
#include "plan/search/cost_model.h"

namespace shardfit {
namespace {

/// `prepare` comes before each repetition, and is not timed.
template <typename Prepare, typename Work>
std::vector<double> sorted_seconds(int64_t repetitions, const Prepare& prepare, const Work& work) {
  std::vector<double> seconds(repetitions);
  for (double& taken : seconds) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    work();
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds;
}

double median(const std::vector<double>& sorted) {
  return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

class BenchDriver {
 public:
  BenchDriver(const Engine& engine, uint64_t seed)
      : engine_(engine),
        sampler_(engine.kernels(), engine.runner().model().config.vocabulary),
        random_(seed) {}

  /// Truncates or extends every slot to `length` tokens.
  void start_at(int64_t length) {
    for (SlotId id = 0; id < kv_pool().count(); ++id) kv_pool().rollback(id, length);
    feed_to(length);
  }

  /// Appends `tokens` tokens to every slot `rounds` times, and samples greedily after each round.
  void feed(int64_t rounds, int64_t tokens) {
    for (int64_t round = 0; round < rounds; ++round) feed_to(kv_pool().length(0) + tokens);
  }

 private:
  KvPool& kv_pool() const { return engine_.runner().kv_pool(); }

  void feed_to(int64_t end) {
    const auto vocabulary = static_cast<uint64_t>(engine_.runner().model().config.vocabulary);
    for (SlotId id = 0; id < kv_pool().count(); ++id) {
      for (int64_t at = kv_pool().length(id); at < end; ++at) {
        batch_.push_back(
            {static_cast<TokenId>(random_() % vocabulary), id, at, end, at + 1 == end});
        if (std::ssize(batch_) == engine_.runner().runtime_config().chunk_tokens) flush();
      }
    }
    if (!batch_.empty()) flush();
  }

  void flush() {
    engine_.runner().forward(batch_);
    int64_t outputs = 0;
    for (const BatchToken& token : batch_) {
      if (!token.wants_logits) continue;
      sampler_.sample(engine_, outputs++, {}, kv_pool().tokens(token.slot), 0);
    }
    engine_.supervisor.commit_tokens(outputs);
    batch_.clear();
  }

  Engine engine_;
  Sampler sampler_;
  std::mt19937_64 random_;
  std::vector<BatchToken> batch_;
};

/// Generates greedy answers to random prompts, because a drafter needs the model's own tokens.
double speculative_rate(const Engine& engine, const BenchOptions& options) {
  const RuntimeConfig& config = engine.runner().runtime_config();
  std::mt19937_64 random(options.seed);
  std::vector<std::vector<TokenId>> prompts(config.batch);
  int64_t tokens = 0;
  const auto generate = [&](int64_t new_tokens) {
    tokens = 0;
    Scheduler scheduler(engine, nullptr);
    for (const std::vector<TokenId>& prompt : prompts) {
      scheduler.admit(
          {.prompt = prompt,
           .settings = {.sampling = {.temperature = 0}, .max_new_tokens = new_tokens},
           .on_done = [&](const Generation& done) { tokens += std::ssize(done.token_ids); }});
    }
    while (!scheduler.idle()) scheduler.step();
  };
  const auto prefill = [&] {
    for (std::vector<TokenId>& prompt : prompts) {
      prompt.resize(std::max<int64_t>(options.after_prompt ? options.prompt_tokens : 0, 1));
      for (TokenId& token : prompt)
        token = static_cast<TokenId>(random() % engine.runner().model().config.vocabulary);
    }
    generate(1);
  };
  const double seconds =
      median(sorted_seconds(options.repetitions, prefill, [&] { generate(options.new_tokens); }));
  return static_cast<double>(tokens) / seconds;
}

BenchResult measure(const Engine& engine, const BenchOptions& options) {
  const RuntimeConfig& config = engine.runner().runtime_config();
  if (options.context() > config.context) {
    fail("the benchmark needs a context of {}, but --context is {}", options.context(),
         config.context);
  }
  BenchDriver driver(engine, options.seed);
  double disk_bytes_per_token = 0;  // Of the last repetition.
  const auto rate = [&](int64_t start, int64_t rounds, int64_t tokens) {
    const auto total = static_cast<double>(rounds * tokens * config.batch);
    disk_bytes_per_token = 0;
    if (total == 0) return 0.0;
    const auto prepare = [&] { driver.start_at(start); };
    prepare();
    driver.feed(rounds, std::min(tokens, config.chunk_tokens));  // To warm up.
    return total / median(sorted_seconds(options.repetitions, prepare, [&] {
             const uint64_t before = engine.runner().disk_bytes();
             driver.feed(rounds, tokens);
             disk_bytes_per_token =
                 static_cast<double>(engine.runner().disk_bytes() - before) / total;
           }));
  };
  BenchResult result{rate(0, 1, options.prompt_tokens),
                     rate(options.after_prompt ? options.prompt_tokens : 0, options.new_tokens, 1)};
  result.disk_bytes_per_token = disk_bytes_per_token;

  constexpr int64_t kScans = 10;
  uint64_t scanned = 0;
  // The fastest scan is used, because the result is an upper bound on bandwidth.
  const double seconds = sorted_seconds(
                             kScans, [] {}, [&] { scanned = engine.runner().scan_weights(); })
                             .front();
  result.read_bytes_per_second = static_cast<double>(scanned) / seconds;
  const double steps_per_second =
      result.decode_tokens_per_second / static_cast<double>(config.batch);
  const double step_bytes =
      CostModel(engine.runner().model(), Hardware()).decode_step_bytes(config.batch);
  result.bandwidth_share = steps_per_second * step_bytes / result.read_bytes_per_second;
  const Plan& plan = engine.supervisor.plan();
  const bool is_asked = plan.speculate != Speculate::automatic || !plan.draft_model.empty();
  if (plan.speculation && is_asked && options.new_tokens > 0)
    result.decode_tokens_per_second = speculative_rate(engine, options);
  return result;
}

}  // namespace

int64_t BenchOptions::context() const {
  check_in_range("--prompt-tokens", prompt_tokens, 0, limits::kContext);
  check_in_range("--new-tokens", new_tokens, prompt_tokens == 0 ? 1 : 0, limits::kContext);
  check_in_range("--repetitions", repetitions, 1, 1'000'000);
  return after_prompt ? prompt_tokens + new_tokens : std::max(prompt_tokens, new_tokens);
}

BenchResult bench(const Engine& engine, const BenchOptions& options) {
  BenchResult result;
  // A recovery changes the placement, so the whole measurement is repeated.
  while (!engine.supervisor.attempt([&] { result = measure(engine, options); })) continue;
  return result;
}

}  // namespace shardfit
