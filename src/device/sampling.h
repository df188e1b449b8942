#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/numeric.h"

namespace shardfit {

/// Applied in the order of transformers: the penalty, temperature, top-k, top-p, min-p.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;

  constexpr float penalized(float score) const {
    return saturated(score < 0 ? score * repetition_penalty : score / repetition_penalty);
  }
  /// What multiplies a score once the best is subtracted, so no temperature is small enough to
  /// overflow. A masked score must stay masked, so none is large enough to make it zero.
  constexpr float scale() const {
    return std::max(saturated(1 / temperature), std::numeric_limits<float>::min());
  }

 private:
  static constexpr float saturated(double value) {
    const double largest = std::numeric_limits<float>::max();
    return static_cast<float>(std::max(-largest, std::min(value, largest)));
  }
};

struct Pick {
  TokenId token = 0;
  bool all_finite = true;  ///< Of the scores. If not, the token means nothing.
};

}  // namespace shardfit
