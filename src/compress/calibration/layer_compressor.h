// Smooths, prunes and quantizes linear layers, given the statistics of their inputs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "compress/calibration/smoothing_source.h"
#include "compress/calibration/statistics.h"

namespace shardfit {

/// Compresses the weight matrices that share one input. All ranks must make each call together.
class LayerCompressor {
 public:
  LayerCompressor(BlockWeights& weights, const CalibrationContext& ctx,
                  std::vector<Fallback>& fallbacks)
      : weights_(weights), ctx_(ctx), fallbacks_(fallbacks) {}

  static bool modifies(const TensorConversion& conversion) {
    return conversion.scheme || conversion.layer_recipe.pruning;
  }
  static bool uses_hessian(const LayerRecipe& recipe) {
    return recipe.gptq || (recipe.pruning && recipe.pruning->method == PruneMethod::sparsegpt);
  }
  static bool wants_hessian(std::span<WeightEntry* const> entries);

  // These two return a scale for each input channel. The caller must compensate for the scales with
  // `SmoothingSource::divide`.
  std::vector<float> smoothquant_scales(std::span<WeightEntry* const> entries,
                                        const InputStatistics& inputs, double strength) const;
  /// Returns scales that enlarge the most sensitive input channels, so that GPTQ quantizes those
  /// channels more precisely. Returns an empty vector if the layers would not benefit.
  std::vector<float> gptq_channel_scales(std::span<WeightEntry* const> entries,
                                         InputStatistics& inputs);

  /// Prunes and quantizes the entries. `channel_scales` may be empty.
  void compress(std::span<WeightEntry* const> entries, InputStatistics& inputs,
                std::vector<float> channel_scales);
  void record_fallback(const WeightEntry& entry, std::string reason);

 private:
  void factorize(const WeightEntry& entry, Hessian& hessian, bool act_order,
                 std::optional<double> dampening);
  void prune(const WeightEntry& entry, std::span<float> weight, InputStatistics& inputs);
  void quantize(WeightEntry& entry, std::span<float> weight, InputStatistics& inputs,
                std::span<const float> channel_scales, float weight_absmax);

  BlockWeights& weights_;
  const CalibrationContext& ctx_;
  std::vector<Fallback>& fallbacks_;
};

}  // namespace shardfit
