#pragma once

#include <optional>
#include <span>

#include "calibrate/block_weights.h"

namespace shardfit {

/// A step whose outputs can each be made smaller, so that the layers that read them may have their
/// columns stretched and the model stays the same: a norm, or the second half of a gated MLP.
class Producer {
 public:
  /// If `step` is one. Its own weights must be final.
  static std::optional<Producer> of(const Step& step, const Description& model,
                                    BlockWeights& weights);

  bool is_norm() const { return std::holds_alternative<step::Norm>(step_.kind); }
  /// Divides its outputs, and corrects `divisors` for the rounding of a norm's weights.
  void divide(std::span<float> divisors) const;

 private:
  Producer(const Step& step, const Description& model, BlockWeights& weights)
      : step_(step), model_(model), weights_(weights) {}

  void divide_norm(std::span<float> divisors) const;
  void divide_rows(std::span<const float> divisors) const;

  const Step& step_;
  const Description& model_;
  BlockWeights& weights_;
};

}  // namespace shardfit
