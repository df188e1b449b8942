#pragma once

#include <random>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace shardfit {

/// A number from [0, 1), which is all the chance that picking a token takes.
inline double draw_uniform(std::mt19937_64& random) {
  return static_cast<double>(random() >> 11) * 0x1p-53;
}

/// How likely the model found a token, before any penalty or filter.
struct TokenScore {
  TokenId token = 0;
  float logprob = 0;
  std::vector<std::pair<TokenId, float>> top;  ///< The likeliest, in falling order.
};

/// Picks tokens without allocating. One serves any number of sequences.
class Sampler {
 public:
  Sampler(const cpu::Kernels& kernels, int64_t vocabulary);

  /// Changes `scores`, which may be masked with -infinity. `history` is what the penalty falls on.
  TokenId pick(std::span<float> scores, const Sampling& sampling, std::span<const TokenId> history,
               double uniform);
  /// From an output of the engine's last call, on the device that has its logits if that can.
  TokenId pick(const Engine& engine, int64_t output, const Sampling& sampling,
               std::span<const TokenId> history, double uniform);
  /// The score of `token`, with the `count` likeliest.
  TokenScore score(const Engine::Logits& logits, TokenId token, int64_t count);

 private:
  /// Each token of the history once, or none if there is no penalty.
  std::span<const TokenId> penalized(const Sampling& sampling, std::span<const TokenId> history);
  /// Leaves the tokens that pass the filters in `candidates_`, and returns their total weight.
  double filter(const Sampling& sampling, double total);

  const cpu::Kernels& kernels_;
  std::vector<float> weights_;
  std::vector<TokenId> candidates_;
  std::vector<bool> seen_;
};

}  // namespace shardfit
