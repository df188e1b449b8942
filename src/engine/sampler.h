#pragma once

#include <random>
#include <span>
#include <vector>

#include "device/cpu/kernels.h"

namespace shardfit {

/// Applied in the order of transformers: the penalty, temperature, top-k, top-p, min-p.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
};

/// Picks tokens without allocating. One serves any number of sequences.
class Sampler {
 public:
  Sampler(const cpu::Kernels& kernels, int64_t vocabulary);

  /// Changes `scores`, which may be masked with -infinity. `history` is what the penalty falls on.
  TokenId pick(std::span<float> scores, const Sampling& sampling, std::span<const TokenId> history,
               std::mt19937_64& random);

 private:
  void penalize(std::span<float> scores, double penalty, std::span<const TokenId> history);
  /// Leaves the tokens that pass the filters in `candidates_`, and returns their total weight.
  double filter(const Sampling& sampling, double total);

  const cpu::Kernels& kernels_;
  std::vector<float> weights_;
  std::vector<TokenId> candidates_;
  std::vector<bool> seen_;
};

}  // namespace shardfit
