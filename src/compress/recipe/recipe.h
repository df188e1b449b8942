// Represents a recipe of llm-compressor or SparseML, and applies its modifiers to a model's layers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// The modifiers of a recipe run together, one decoder block at a time: first smoothing, then
/// pruning, then quantization.
struct Recipe {
  struct Scope {
    bool covers(const TensorConversion& conversion) const;

    std::vector<ModulePattern> targets;
    std::vector<ModulePattern> ignore;
    std::string where;
  };
  struct PruningModifier {
    Scope scope;
    std::vector<Pruning> by_block;  ///< One entry per decoder block, or one for all.
  };
  struct QuantizationModifier {
    Scope scope;
    Scheme scheme;
    LayerRecipe layer_recipe;
  };

  /// A GPTQ modifier that has no scheme of its own, and uses the schemes of earlier modifiers.
  struct GptqModifier {
    Scope scope;
    std::optional<double> dampening;
    bool act_order = true;
  };

  bool needs_data() const;
  void apply(TensorConversion& conversion) const;
  /// Rejects a target that matches no layer.
  void check_targets(const WeightSelection& selection) const;
  /// Returns a warning for each `ignore` pattern that matches nothing.
  std::vector<std::string> warnings(const WeightSelection& selection) const;

  Json document;  ///< Wrapper segments are stripped from its module names.
  std::optional<Smoothing> smoothing;
  std::vector<PruningModifier> pruning_modifiers;
  std::vector<QuantizationModifier> quantization_modifiers;
  std::vector<GptqModifier> gptq_modifiers;
  /// Targets that must match some layer, but have no other effect.
  std::vector<Scope> required_targets;
};

/// Reads YAML, JSON, or Markdown with YAML front matter. Anything unsupported is an InputError.
Recipe read_recipe(const std::filesystem::path& path);
// `read_recipe` calls the next two functions in turn.
Json read_recipe_document(const std::filesystem::path& path);
Recipe parse_recipe(Json document, const std::string& where);
Json parse_recipe_document(std::string_view text, const std::filesystem::path& path);

}  // namespace shardfit
