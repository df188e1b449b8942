// Implements `--fit`, a mixed-precision search for the most accurate model within a file size.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "calibrate/whole_runs.h"
#include "compress/compression_spec.h"

namespace shardfit {

/// Chooses a bit width and a group size for each set of layers that must share a scheme, so that
/// the estimated error is smallest within the size limit.
class Fitter {
 public:
  /// Throws if even the lowest bit width exceeds the size limit. The arguments must outlive this.
  Fitter(const ModelSource& files, const CompressionSpec& method, const Graph& model);

  /// Returns the samples for measuring sensitivity and the samples for calibrating the trial model.
  /// GPTQ's error is lower on its calibration data, most of all in the widest layers, so the two
  /// sets overlap only if there are few samples.
  static std::pair<Samples, Samples> set_aside(const Samples& samples);
  /// Measures each set's sensitivity as the KL divergence when only that set is taken from `trial`,
  /// a uniform 4-bit model. Returns the chosen schemes in their saved JSON form.
  Json choose(const Subject& original, const Subject& trial, const Samples& samples,
              const Crew& crew, const Reporter& reporter) const;
  static std::map<std::string, Scheme> schemes_in(const Json& choices);

 private:
  struct Option {
    int bits = 0;
    int64_t group = 0;
    double error = 0;  ///< Estimated error, relative to the trial model's scheme.
    uint64_t bytes = 0;
  };
  struct Set {
    std::vector<ParameterId> parameters;
    std::vector<size_t> conversions;
    std::vector<Option> options;  ///< The first option is the smallest.
  };

  void add(Set set);
  void list_options(Set& set, int64_t trial_group, bool may_regroup) const;
  Json choices_of(const std::vector<size_t>& picks) const;
  uint64_t file_bytes(const std::vector<size_t>& picks) const;
  std::vector<size_t> best_picks(const std::vector<double>& sensitivities, uint64_t room) const;

  const ModelSource& files_;
  const CompressionSpec& method_;
  WeightSelection uniform_;
  std::vector<Set> sets_;
};

}  // namespace shardfit
