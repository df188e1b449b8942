// Turns the flags or the recipe of `compress` into a decision for each tensor.
#pragma once

#include <map>
#include <optional>

#include "compress/recipe/recipe.h"
#include "compress/selection.h"

namespace shardfit {

/// The compression that the user asked for, by flags or by a recipe. The constructor rejects flags
/// that contradict each other.
class CompressionSpec {
 public:
  explicit CompressionSpec(CompressOptions options);

  const CompressOptions& options() const { return options_; }
  const std::optional<Recipe>& recipe() const { return recipe_; }
  const std::optional<Smoothing>& smoothing() const { return smoothing_; }
  /// Whether the model must be run on calibration data.
  bool needs_calibration() const;
  /// Returns the settings that determine the output's bytes.
  Json identity() const;

  /// Decides what happens to each tensor. `fitted` overrides the schemes of some tensors with those
  /// that `--fit` chose. Throws InputError if nothing is left to compress, or if a recipe's target
  /// matches nothing. Also throws if transformers would not load the output correctly, unless
  /// `--force` is set.
  WeightSelection select(const ModelSource& model,
                         const std::map<std::string, Scheme>& fitted = {}) const;

 private:
  void check_flags() const;
  void read_schemes();

  CompressOptions options_;
  std::optional<Recipe> recipe_;
  std::optional<Smoothing> smoothing_;
  std::optional<Scheme> block_scheme_;
  std::optional<Scheme> head_scheme_;
  LayerRecipe layer_recipe_;
};

}  // namespace shardfit
