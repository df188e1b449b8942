#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardfit {

Sampler::Sampler(const cpu::Kernels& kernels, int64_t vocabulary)
    : kernels_(kernels), weights_(vocabulary), seen_(vocabulary) {
  candidates_.reserve(vocabulary);
}

std::span<const TokenId> Sampler::penalized(const Sampling& sampling,
                                            std::span<const TokenId> history) {
  if (sampling.repetition_penalty == 1) return {};
  candidates_.clear();
  for (const TokenId token : history) {
    if (!seen_[token]) candidates_.push_back(token);
    seen_[token] = true;
  }
  for (const TokenId token : candidates_) seen_[token] = false;
  return candidates_;
}

double Sampler::filter(const Sampling& sampling, double total) {
  const bool uses_top_k = sampling.top_k > 0 && sampling.top_k < std::ssize(weights_);
  const bool uses_top_p = sampling.top_p < 1;
  // All tokens below this weight sum to less than top-p drops, so they need no sorting.
  const double floor = uses_top_p && !uses_top_k
                           ? (1 - sampling.top_p) * total / static_cast<double>(2 * weights_.size())
                           : 0;
  candidates_.clear();
  for (TokenId token = 0; token < std::ssize(weights_); ++token) {
    if (weights_[token] > floor) candidates_.push_back(token);
  }

  const auto heavier = [&](TokenId a, TokenId b) {
    return weights_[a] != weights_[b] ? weights_[a] > weights_[b] : a < b;
  };
  const auto weight_of_candidates = [&] {
    double sum = 0;
    for (const TokenId token : candidates_) sum += weights_[token];
    return sum;
  };
  if (uses_top_k) {
    const auto end = candidates_.begin() + std::min(sampling.top_k, std::ssize(candidates_));
    std::partial_sort(candidates_.begin(), end, candidates_.end(), heavier);
    candidates_.erase(end, candidates_.end());
    total = weight_of_candidates();
  } else if (uses_top_p) {
    std::sort(candidates_.begin(), candidates_.end(), heavier);
  }
  if (uses_top_p) {
    size_t kept = 0;
    for (double mass = 0;
         kept < candidates_.size() && (kept == 0 || mass < sampling.top_p * total);) {
      mass += weights_[candidates_[kept++]];
    }
    candidates_.resize(kept);
  }
  // The likeliest token has weight 1, so `min_p` is an absolute threshold here.
  std::erase_if(candidates_, [&](TokenId token) { return weights_[token] < sampling.min_p; });
  return weight_of_candidates();
}

TokenId Sampler::sample(std::span<float> scores, const Sampling& sampling,
                        std::span<const TokenId> history, double uniform) {
  for (const TokenId token : penalized(sampling, history)) {
    if (!std::isinf(scores[token])) scores[token] = sampling.penalized(scores[token]);
  }
  const auto best = static_cast<TokenId>(kernels_.argmax(scores).index);
  if (sampling.temperature == 0) return best;

  const double total =
      kernels_.exponentiate(scores, scores[best], sampling.scale(), weights_.data());
  double left = filter(sampling, total) * uniform;
  for (const TokenId token : candidates_) {
    left -= weights_[token];
    if (left < 0) return token;
  }
  return best;
}

TokenId Sampler::sample(const Engine& engine, int64_t output, const Sampling& sampling,
                        std::span<const TokenId> history, double uniform) {
  if (!engine.runner().can_sample()) {
    return sample(engine.logits(output, history).values, sampling, history, uniform);
  }
  const SampleResult sampled =
      engine.runner().sample(output, sampling, penalized(sampling, history), uniform);
  if (!sampled.all_finite) throw NotFiniteError(history);
  return sampled.token;
}

TokenScore Sampler::score(const Engine::Logits& logits, TokenId token, int64_t count) {
  const std::span<const float> values = logits.values;
  const float max_logit = values[logits.best];
  const double log_sum_exp =
      max_logit + std::log(kernels_.exponentiate(values, max_logit, 1, nullptr));
  const auto logprob = [&](TokenId id) { return static_cast<float>(values[id] - log_sum_exp); };
  candidates_.resize(count > 1 ? values.size() : 1);
  std::iota(candidates_.begin(), candidates_.end(), count > 1 ? 0 : logits.best);
  const auto end = candidates_.begin() + std::min(count, std::ssize(candidates_));
  std::partial_sort(candidates_.begin(), end, candidates_.end(), [&](TokenId a, TokenId b) {
    return values[a] != values[b] ? values[a] > values[b] : a < b;
  });
  TokenScore found{token, logprob(token)};
  for (const TokenId id : std::span(candidates_.begin(), end))
    found.top.emplace_back(id, logprob(id));
  return found;
}

}  // namespace shardfit
