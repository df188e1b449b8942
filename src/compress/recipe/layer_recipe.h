// Settings for calibrated compression: pruning, GPTQ, static scales and SmoothQuant.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/module_names.h"
#include "quant/scheme.h"
#include "shardfit/compress.h"

namespace shardfit {

struct Pruning {
  /// Parses a sparsity such as "0.5" or "2:4". `where` names the text in error messages.
  static Pruning parse(std::string_view text, std::string_view where);

  double sparsity = 0;
  int64_t nm_group_size = 0;  ///< The M of N:M sparsity, or 0 for unstructured sparsity.
  PruneMethod method = PruneMethod::sparsegpt;
  std::optional<double> dampening;
};

/// What calibration does to one weight.
struct LayerRecipe {
  bool needs_data() const { return gptq || pruning || per_tensor_scale || static_input_scale; }

  bool gptq = false;
  /// GPTQ quantizes the columns with the largest activations first.
  bool act_order = true;
  std::optional<double> dampening;
  std::optional<Pruning> pruning;
  /// Uses one scale for the whole tensor instead of the scheme's per-channel scales.
  bool per_tensor_scale = false;
  /// Stores one calibrated input scale instead of using the scheme's dynamic scales.
  bool static_input_scale = false;
};

/// Settings for SmoothQuant. It scales down the outlier channels of a norm's output, and scales up
/// the weights of the following layers to match.
struct Smoothing {
  double strength = 0.5;
  /// The modules whose outputs are smoothed. If empty, all eligible norms are smoothed.
  std::vector<ModulePattern> sources;
  std::vector<ModulePattern> ignore;
};

/// Returns a preset's scheme and its calibration settings. Only `FP8` needs calibration.
std::pair<Scheme, LayerRecipe> find_preset(std::string_view name, int64_t group,
                                           std::string_view flag);

/// Whether a pattern matches a weight, its layer, or any module that contains the layer.
bool matches_weight_or_parent(const ModulePattern& pattern, std::string_view weight);

/// Returns `value`, or throws an InputError if it is outside [0, 1].
double checked_fraction(std::string_view name, double value);

}  // namespace shardfit
