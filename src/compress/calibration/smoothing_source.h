// Folds per-channel scales into the node before a linear layer, as SmoothQuant and AWQ do.
#pragma once

#include <optional>
#include <span>

#include "compress/calibration/block_weights.h"

namespace shardfit {

/// A node whose output channels can be scaled down: a norm, or the up projection of a gated MLP.
/// The layers that read the node's output scale their weights up to match, so the model computes
/// the same function.
class SmoothingSource {
 public:
  /// Returns nullopt if `node` cannot absorb scales. The node's own weights must be final.
  static std::optional<SmoothingSource> of(const Node& node, const Graph& model,
                                           BlockWeights& weights);

  /// Divides each output channel by its divisor. A norm's new weights are rounded to their dtype,
  /// so for a norm `divisors` is updated to the ratios that were really applied.
  void divide(std::span<float> divisors) const;

 private:
  SmoothingSource(const Node& node, const Graph& model, BlockWeights& weights)
      : node_(node), model_(model), weights_(weights) {}

  void divide_rows(std::span<const float> divisors) const;

  const Node& node_;
  const Graph& model_;
  BlockWeights& weights_;
};

}  // namespace shardfit
