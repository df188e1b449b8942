#include "engine/scoring.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardfit {
namespace {

constexpr SlotId kSlot = 0;

int64_t vocabulary_of(const Engine& engine) {
  return engine.runner().model().config.vocabulary;
}

}  // namespace

LogitStream::LogitStream(const Engine& engine, std::span<const TokenId> tokens, int64_t prefill)
    : engine_(engine), tokens_(tokens), prefill_(prefill) {
  engine.runner().kv_pool().free(kSlot);
}

// After a recovery the chunk starts before `position_`, to refill the KV cache.
void LogitStream::feed_chunk() {
  Runner& runner = engine_.runner();
  const int64_t first = runner.kv_pool().length(kSlot);
  const int64_t end =
      std::min(std::max(prefill_, position_ + 1), first + runner.runtime_config().chunk_tokens);
  batch_.clear();
  for (int64_t at = first; at < end; ++at) {
    batch_.push_back({tokens_[at], kSlot, at, std::max(prefill_, at + 1), at >= position_});
  }
  runner.forward(batch_);
  ready_ = {position_, end};
}

Engine::Logits LogitStream::next() {
  Engine::Logits logits;
  const auto compute = [&] {
    while (!ready_.contains(position_)) feed_chunk();
    logits = engine_.logits(position_ - ready_.begin, tokens_.first(position_ + 1));
  };
  while (!engine_.supervisor.attempt(compute)) ready_ = {};
  engine_.supervisor.commit_tokens(1);
  ++position_;
  return logits;
}

void check_scoring_input(std::span<const TokenId> tokens, int64_t vocabulary, int64_t context,
                         std::string_view where) {
  check_tokens(tokens, vocabulary, where);
  if (std::ssize(tokens) <= context) return;
  fail("{} has {} tokens, beyond the context of {}; shorten it or raise --context", where,
       tokens.size(), context);
}

Evaluator::Evaluator(const Engine& model, std::optional<Engine> baseline)
    : model_(model), baseline_(std::move(baseline)) {
  if (!baseline_) return;
  if (vocabulary_of(*baseline_) != vocabulary_of(model)) {
    fail("the baseline's vocabulary has {} tokens and the model's {}; they must be the same",
         vocabulary_of(*baseline_), vocabulary_of(model));
  }
  weights_.resize(vocabulary_of(model));
}

void Evaluator::add(std::span<const TokenId> sample, std::string_view where) {
  if (sample.size() < 2) return;
  const auto stream_of = [&](const Engine& engine) {
    check_scoring_input(sample, vocabulary_of(engine), engine.runner().runtime_config().context,
                        where);
    return LogitStream(engine, sample, std::ssize(sample));
  };
  LogitStream model = stream_of(model_);
  std::optional<LogitStream> baseline;
  if (baseline_) baseline.emplace(stream_of(*baseline_));

  for (const TokenId target : sample.subspan(1)) {
    const Engine::Logits logits = model.next();
    const float max_logit = logits.values[logits.best];
    const double log_sum_exp =
        max_logit + std::log(model_.kernels().exponentiate(logits.values, max_logit, 1, nullptr));
    nll_sum_ += log_sum_exp - logits.values[target];
    if (baseline) compare(logits, log_sum_exp, baseline->next(), target);
    ++tokens_;
  }
  ++samples_;
}

void Evaluator::compare(const Engine::Logits& model, double model_log_sum_exp,
                        const Engine::Logits& baseline, TokenId target) {
  const float max_logit = baseline.values[baseline.best];
  const double total =
      model_.kernels().exponentiate(baseline.values, max_logit, 1, weights_.data());
  const double log_sum_exp = max_logit + std::log(total);
  double weighted_gap = 0;
  for (size_t token = 0; token < weights_.size(); ++token) {
    weighted_gap += weights_[token] * (double{baseline.values[token]} - model.values[token]);
  }
  kl_sum_ += weighted_gap / total - (log_sum_exp - model_log_sum_exp);
  baseline_nll_sum_ += log_sum_exp - baseline.values[target];
  top1_matches_ += model.best == baseline.best ? 1 : 0;
}

Evaluation Evaluator::result() const {
  const auto mean = [&](double sum) { return sum / static_cast<double>(tokens_); };
  Evaluation evaluation{std::exp(mean(nll_sum_)), tokens_, samples_};
  if (baseline_) {
    evaluation.comparison = {std::exp(mean(baseline_nll_sum_)), std::max(mean(kl_sum_), 0.0),
                             mean(static_cast<double>(top1_matches_))};
  }
  return evaluation;
}

}  // namespace shardfit
