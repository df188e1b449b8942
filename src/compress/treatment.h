#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/names.h"
#include "encoding/scheme.h"
#include "shardfit/compress.h"

namespace shardfit {

struct Pruning {
  /// "0.5" or "2:4". `where` names the text in errors.
  static Pruning parse(std::string_view text, std::string_view where);

  double sparsity = 0;
  int64_t run = 0;  ///< If not 0, every run of so many inputs has that share of zeros.
  PruneMethod method = PruneMethod::sparsegpt;
  std::optional<double> dampening;
};

/// What calibration does to one weight.
struct Treatment {
  bool needs_data() const { return gptq || pruning || one_scale || static_inputs; }

  bool gptq = false;
  bool reorders = true;  ///< GPTQ takes the most active inputs first.
  std::optional<double> dampening;
  std::optional<Pruning> pruning;
  bool one_scale = false;      ///< For the whole tensor, where the scheme has one for each row.
  bool static_inputs = false;  ///< One scale that is stored, in place of the scheme's own.
};

/// SmoothQuant: it moves the range of a norm's outputs into the layers that read them.
struct Smoothing {
  double strength = 0.5;
  std::vector<ModulePattern> producers;  ///< If there are none, all the norms that can be.
  std::vector<ModulePattern> ignore;
};

/// A preset, and what it asks of calibration. `FP8` is the one that asks anything.
std::pair<Scheme, Treatment> find_preset(std::string_view name, int64_t group,
                                         std::string_view flag);

/// Whether a pattern names a weight, its layer, or a module above that.
bool names_or_holds(const ModulePattern& pattern, std::string_view weight);

/// Refuses a number outside [0, 1].
double fraction(std::string_view name, double value);

}  // namespace shardfit
