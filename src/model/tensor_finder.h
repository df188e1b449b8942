#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "model/description.h"
#include "model/tensor_names.h"

namespace shardfit {

using Dimensions = std::vector<Dimension>;

/// How some activations are rounded, with the fixed scale and zero point if there are any.
struct StoredRule {
  ActivationFormat format;
  std::vector<StoredWeight> numbers;
};

/// All that a checkpoint holds of one linear module.
struct StoredLinear {
  StoredWeight weight;
  std::optional<StoredWeight> bias;
  std::optional<StoredRule> input;

  /// Some of its outputs.
  StoredLinear slice(Range rows) const {
    return {weight.slice(rows), bias ? std::optional(bias->slice(rows)) : std::nullopt, input};
  }
};

/// What a spec expects of a linear module.
struct LinearShape {
  /// What compressed-tensors takes it for. A router was a Linear once, and now has its own class.
  enum class Class { linear, conv1d, router };

  Dimension outputs;
  Dimension inputs;
  bool bias = false;
  Class module_class = Class::linear;
};

/// Finds a model's tensors, by their names in memory, and holds them against what is expected.
/// Errors name them as they are stored.
class TensorFinder {
 public:
  TensorFinder(const Spec& spec, const Checkpoint& checkpoint);

  bool has(const std::string& name) const { return is_stored(checkpoint_, names_.stored(name)); }
  bool has_any(const std::string& prefix) const { return names_.has_any(names_.stored(prefix)); }
  /// A tensor that is never quantized.
  StoredWeight plain(const std::string& name, const Dimensions& dimensions);
  StoredWeight table(const std::string& module, const Dimensions& dimensions);
  /// `alias` is what the config may call it besides.
  StoredLinear linear(const std::string& module, const LinearShape& shape,
                      const std::string& alias = {});
  /// The modules that the fused experts `stack` stand for, each of that shape.
  std::vector<StoredLinear> stacked(const std::string& stack, const LinearShape& shape,
                                    Stacking stacking, const std::string& alias);
  /// A head never has a bias.
  StoredLinear head(const std::string& module, const LinearShape& shape);
  /// The rule of a head with that weight, which may be the embedding's.
  std::optional<StoredRule> head_input(const std::string& module, const StoredWeight& used);
  /// `which` is "k" or "v".
  std::optional<StoredRule> cache_rule(const std::string& attention, const std::string& which);

  bool equal(const StoredWeight& first, const StoredWeight& second) const;
  [[noreturn]] void reject(const StoredWeight& found, std::string_view problem) const;
  /// What was not asked for. Outside a wrapper's towers and the skipped modules that is an error,
  /// since it would have changed the arithmetic.
  std::vector<IdleModule> leftovers() const;

 private:
  // These take stored names.
  const TensorInfo& require(const std::string& name);
  const TensorInfo& require_plain(const std::string& name, const Dimensions& dimensions);
  StoredWeight weight(const std::string& name, const Dimensions& dimensions,
                      const ModuleFormat& format);
  std::vector<StoredWeight> stacked_weights(const std::string& name, const LinearShape& shape,
                                            Stacking stacking, const ModuleFormat& format);
  /// One for each weight of the stack. `stem` lacks the ending "_scale".
  std::vector<StoredRule> rules(const ActivationFormat& format, const std::string& stem,
                                Stacking stacking = {1});
  std::string input_stem(std::string_view prefix) const;
  void mark_used(const StoredWeight& found);

  ModuleFormat format_of(const std::string& module, std::string_view module_class,
                         const std::string& alias = {}) const;

  const Spec& spec_;
  const Checkpoint& checkpoint_;
  QuantizationConfig config_;
  TensorNames names_;
  std::unordered_set<const TensorInfo*> used_;
};

}  // namespace shardfit
