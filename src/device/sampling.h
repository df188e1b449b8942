// The sampling parameters and result that the host and device samplers share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/numeric.h"

namespace shardfit {

/// The parameters apply in the same order as in transformers: repetition penalty, temperature,
/// top-k, top-p, min-p.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;

  constexpr float penalized(float score) const {
    return saturated(score < 0 ? score * repetition_penalty : score / repetition_penalty);
  }
  /// Returns 1 / temperature, which multiplies a logit after the maximum is subtracted. The result
  /// is finite, so a tiny temperature cannot overflow. It is also nonzero, so a masked logit stays
  /// masked at a huge temperature.
  constexpr float scale() const {
    return std::max(saturated(1 / temperature), std::numeric_limits<float>::min());
  }

 private:
  static constexpr float saturated(double value) {
    const double largest = std::numeric_limits<float>::max();
    return static_cast<float>(std::max(-largest, std::min(value, largest)));
  }
};

struct SampleResult {
  TokenId token = 0;
  /// False if any logit was NaN or infinite. The token is then meaningless.
  bool all_finite = true;
};

}  // namespace shardfit
