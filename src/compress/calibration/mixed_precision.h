// Implements `--fit`, a mixed-precision search for the most accurate model within a file size.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "compress/calibration/full_model.h"
#include "compress/compression_spec.h"

namespace shardfit {

/// Chooses a bit width and a group size for each set of layers that must share a scheme. The search
/// minimizes the estimated error within the size limit.
class MixedPrecisionSearch {
 public:
  /// Throws if even the lowest bit width exceeds the size limit. The arguments must outlive this.
  MixedPrecisionSearch(const ModelSource& files, const CompressionSpec& spec, const Graph& model);

  /// Returns the samples for measuring sensitivity and the samples for calibrating the trial model.
  /// The two lists overlap only if there are few samples. Overlap biases the measurement, because
  /// GPTQ overfits its calibration data, especially in the widest layers.
  static std::pair<Samples, Samples> split_samples(const Samples& samples);
  /// Measures the sensitivity of each set of layers by quantizing only that set and computing the
  /// KL divergence. The quantized weights come from `trial`, a uniform 4-bit model. Returns the
  /// chosen schemes in their saved JSON form.
  Json choose(const CalibrationModel& original, const CalibrationModel& trial,
              const Samples& samples, const CalibrationContext& ctx,
              const Reporter& reporter) const;
  static std::map<std::string, Scheme> schemes_in(const Json& choices);

 private:
  struct Option {
    int bits = 0;
    int64_t group_size = 0;
    double error = 0;  ///< Estimated error, relative to the trial model's scheme.
    uint64_t bytes = 0;
  };
  struct LayerSet {
    std::vector<ParameterId> parameters;
    std::vector<size_t> conversions;
    std::vector<Option> options;  ///< The first option is the smallest.
  };

  void add(LayerSet set);
  void list_options(LayerSet& set, int64_t trial_group_size, bool may_regroup) const;
  Json choices_of(const std::vector<size_t>& picks) const;
  uint64_t file_bytes(const std::vector<size_t>& picks) const;
  std::vector<size_t> best_picks(const std::vector<double>& sensitivities, uint64_t budget) const;

  const ModelSource& files_;
  const CompressionSpec& spec_;
  WeightSelection uniform_;
  std::vector<LayerSet> sets_;
};

}  // namespace shardfit
