#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// A recipe of llm-compressor or SparseML. Its steps run together, a block at a time: smoothing,
/// then pruning, then quantization.
struct Recipe {
  struct Scope {
    bool covers(const Conversion& conversion) const;

    std::vector<ModulePattern> targets;
    std::vector<ModulePattern> ignore;
    std::string where;
  };
  struct Prune {
    Scope scope;
    std::vector<Pruning> by_block;  ///< Or one for all.
  };
  struct Quantize {
    Scope scope;
    Scheme scheme;
    Treatment treatment;
  };

  /// GPTQ, to the schemes that other steps give.
  struct Solve {
    Scope scope;
    std::optional<double> dampening;
    bool reorders = true;
  };

  bool needs_data() const;
  void apply(Conversion& conversion) const;
  /// Refuses a target that matches nothing.
  void check_targets(const Selection& selection) const;
  /// One for each `ignore` that matches nothing.
  std::vector<std::string> warnings(const Selection& selection) const;

  Json document;  ///< Without the names that wrappers add.
  std::optional<Smoothing> smoothing;
  std::vector<Prune> prunes;
  std::vector<Quantize> quantizes;
  std::vector<Solve> solves;
  std::vector<Scope> mentions;  ///< Other targets, which must only exist.
};

/// YAML, JSON, or Markdown with YAML in front. What is not supported is an InputError.
Recipe read_recipe(const std::filesystem::path& path);
// The halves of `read_recipe`.
Json read_recipe_document(const std::filesystem::path& path);
Recipe recipe_of(Json document, const std::string& where);
Json parse_recipe_document(std::string_view text, const std::filesystem::path& path);

}  // namespace shardfit
