// Smooths, prunes and quantizes linear layers, given the statistics of their inputs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "calibrate/producer.h"
#include "calibrate/statistics.h"

namespace shardfit {

/// Compresses the weight matrices that share one input. All ranks must make each call together.
class Treater {
 public:
  Treater(BlockWeights& weights, const Crew& crew, std::vector<Fallback>& fallbacks)
      : weights_(weights), crew_(crew), fallbacks_(fallbacks) {}

  static bool changes(const TensorConversion& conversion) {
    return conversion.scheme || conversion.layer_recipe.pruning;
  }
  static bool wants_hessian(std::span<Slab* const> slabs);

  // These two return a scale for each input channel. The caller must compensate for the scales with
  // `SmoothingSource::divide`.
  /// Returns the SmoothQuant scales.
  std::vector<float> smoothing(std::span<Slab* const> slabs, const Statistics& inputs,
                               double strength) const;
  /// Returns scales that give a finer grid to the channels whose errors cost most. Returns an empty
  /// vector if the layers would not benefit.
  std::vector<float> stretch(std::span<Slab* const> slabs, Statistics& inputs);

  /// Prunes and quantizes the entries. `channel_scales` may be empty.
  void treat(std::span<Slab* const> slabs, Statistics& inputs, std::vector<float> stretch);
  void fall_back(const Slab& slab, std::string reason);

 private:
  void factor(const Slab& slab, Hessian& hessian, bool reorders, std::optional<double> dampening);
  void prune(const Slab& slab, std::span<float> weight, Statistics& inputs);
  void quantize(Slab& slab, std::span<float> weight, Statistics& inputs,
                std::span<const float> stretch, float largest);

  BlockWeights& weights_;
  const Crew& crew_;
  std::vector<Fallback>& fallbacks_;
};

}  // namespace shardfit
