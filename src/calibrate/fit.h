#pragma once

#include <map>
#include <string>
#include <vector>

#include "calibrate/whole_runs.h"
#include "compress/method.h"

namespace shardfit {

/// `--fit`: the widths and groups, for each set of layers that must share them, with the least
/// error within a size.
class Fitter {
 public:
  /// Refuses a size that the narrowest widths are above. All three must outlive it.
  Fitter(const AnyModel& files, const Method& method, const Description& model);

  /// The samples to measure on, and those for the trial. GPTQ errs less on what it has seen, and
  /// most so in the widest layers, so they overlap only where there are few.
  static std::pair<Samples, Samples> set_aside(const Samples& samples);
  /// Puts each set of `trial`, which has 4 bits throughout, in the original by itself, and measures
  /// what that does to the logits. Returns the choices as they are saved.
  Json choose(const Subject& original, const Subject& trial, const Samples& samples,
              const Crew& crew, const Reporter& reporter) const;
  static std::map<std::string, Scheme> schemes_in(const Json& choices);

 private:
  struct Option {
    int bits = 0;
    int64_t group = 0;
    double error = 0;  ///< Against that of the trial's.
    uint64_t bytes = 0;
  };
  struct Set {
    std::vector<ParameterId> parameters;
    std::vector<size_t> conversions;
    std::vector<Option> options;  ///< The smallest first.
  };

  void add(Set set);
  void list_options(Set& set, int64_t trial_group, bool may_regroup) const;
  Json choices_of(const std::vector<size_t>& picks) const;
  uint64_t file_bytes(const std::vector<size_t>& picks) const;
  std::vector<size_t> best_picks(const std::vector<double>& sensitivities, uint64_t room) const;

  const AnyModel& files_;
  const Method& method_;
  Selection uniform_;
  std::vector<Set> sets_;
};

}  // namespace shardfit
