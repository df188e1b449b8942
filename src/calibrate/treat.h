#pragma once

#include <optional>
#include <span>
#include <vector>

#include "calibrate/producer.h"
#include "calibrate/statistics.h"

namespace shardfit {

/// Compresses the matrices that read one input. All ranks do so together.
class Treater {
 public:
  Treater(BlockWeights& weights, const Crew& crew, std::vector<Fallback>& fallbacks)
      : weights_(weights), crew_(crew), fallbacks_(fallbacks) {}

  static bool changes(const Conversion& conversion) {
    return conversion.scheme || conversion.treatment.pruning;
  }
  static bool wants_hessian(std::span<Slab* const> slabs);

  // Each gives a factor for each column, by which `Producer::divide` must make up for it.
  /// SmoothQuant's.
  std::vector<float> smoothing(std::span<Slab* const> slabs, const Statistics& inputs,
                               double strength) const;
  /// Gives finer steps to the columns whose errors cost most. Empty where that is of no use.
  std::vector<float> stretch(std::span<Slab* const> slabs, Statistics& inputs);

  /// Prunes and quantizes. `stretch` may be empty.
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
