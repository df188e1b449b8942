// Samples tokens (repetition penalty, temperature, top-k, top-p, min-p) and computes logprobs.
#pragma once

#include <random>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace shardfit {

/// Returns a number in [0, 1). Sampling one token needs no other randomness.
inline double draw_uniform(std::mt19937_64& random) {
  return static_cast<double>(random() >> 11) * 0x1p-53;
}

/// A token's log-probability, before any penalty or filter.
struct TokenScore {
  TokenId token = 0;
  float logprob = 0;
  std::vector<std::pair<TokenId, float>> top;  ///< The likeliest tokens, in descending order.
};

/// Samples without allocating. One sampler serves any number of sequences.
class Sampler {
 public:
  Sampler(const cpu::Kernels& kernels, int64_t vocabulary);

  /// Samples from `scores`, which it modifies. Scores may be masked with -infinity. The repetition
  /// penalty applies to the tokens in `history`.
  TokenId sample(std::span<float> scores, const Sampling& sampling,
                 std::span<const TokenId> history, double uniform);
  /// Samples from row `output` of the last forward call's logits. Runs on the device if possible.
  TokenId sample(const Engine& engine, int64_t output, const Sampling& sampling,
                 std::span<const TokenId> history, double uniform);
  /// Returns the logprob of `token`, and those of the `count` likeliest tokens.
  TokenScore score(const Engine::Logits& logits, TokenId token, int64_t count);

 private:
  /// Returns the distinct tokens of `history`, or none if there is no repetition penalty.
  std::span<const TokenId> penalized(const Sampling& sampling, std::span<const TokenId> history);
  /// Leaves the tokens that pass the filters in `candidates_`, and returns the sum of their
  /// unnormalized probabilities.
  double filter(const Sampling& sampling, double total);

  const cpu::Kernels& kernels_;
  std::vector<float> weights_;
  std::vector<TokenId> candidates_;
  std::vector<bool> seen_;
};

}  // namespace shardfit
