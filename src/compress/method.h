#pragma once

#include <map>
#include <optional>

#include "compress/recipe.h"
#include "compress/selection.h"

namespace shardfit {

/// What the options ask for, by flags or by a recipe. Flags that contradict each other are refused.
class Method {
 public:
  explicit Method(CompressOptions options);

  const CompressOptions& options() const { return options_; }
  const std::optional<Recipe>& recipe() const { return recipe_; }
  const std::optional<Smoothing>& smoothing() const { return smoothing_; }
  /// Whether the model must run on data.
  bool calibrates() const;
  /// All of it that decides the output's bytes.
  Json identity() const;

  /// `fitted` replaces the scheme of the tensors that it names. A model in which nothing is left to
  /// compress, or a target that matches nothing, is an InputError. So is a result that transformers
  /// would not load correctly, unless it is forced.
  Selection select(const AnyModel& model, const std::map<std::string, Scheme>& fitted = {}) const;

 private:
  void check_flags() const;
  void read_schemes();

  CompressOptions options_;
  std::optional<Recipe> recipe_;
  std::optional<Smoothing> smoothing_;
  std::optional<Scheme> blocks_;
  std::optional<Scheme> head_;
  Treatment treatment_;
};

}  // namespace shardfit
