// Finds the tensors of a checkpoint, quantized or not, and checks them against the config.

#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "model/graph/graph.h"
#include "model/graph/tensor_names.h"

namespace shardfit {

using Dimensions = std::vector<Dimension>;

/// How an activation is quantized, with the static scale and zero point if the checkpoint has them.
struct StoredFakeQuant {
  ActivationFormat format;
  std::vector<StoredWeight> qparams;
};

/// Everything that a checkpoint stores for one linear module.
struct StoredLinear {
  StoredWeight weight;
  std::optional<StoredWeight> bias;
  std::optional<StoredFakeQuant> input_quant;

  /// Returns the module that computes only the outputs in `rows`.
  StoredLinear slice(Range rows) const {
    return {weight.slice(rows), bias ? std::optional(bias->slice(rows)) : std::nullopt,
            input_quant};
  }
};

/// What the config expects of a linear module.
struct LinearShape {
  /// The module's PyTorch class. A compressed-tensors config can select modules by class. A router
  /// is a Linear in older versions of transformers, and has a class of its own in newer ones.
  enum class Class { linear, conv1d, router };

  Dimension outputs;
  Dimension inputs;
  bool bias = false;
  Class module_class = Class::linear;
};

/// Looks up tensors by the names that transformers uses in memory. Error messages use the names in
/// the checkpoint's files.
class TensorFinder {
 public:
  TensorFinder(const ModelConfig& config, const Checkpoint& checkpoint);

  bool has(const std::string& name) const { return is_stored(checkpoint_, names_.stored(name)); }
  bool has_any(const std::string& prefix) const { return names_.has_any(names_.stored(prefix)); }
  /// Finds a tensor that checkpoints never quantize.
  StoredWeight plain(const std::string& name, const Dimensions& dimensions) {
    return unquantized_weight(require_plain(names_.stored(name), dimensions));
  }
  StoredWeight embedding_weight(const std::string& module, const Dimensions& dimensions) {
    return weight(names_.stored(module) + ".weight", dimensions, format_of(module, "Embedding"));
  }
  /// `alias` is another name that the quantization config may use for the module.
  StoredLinear linear(const std::string& module, const LinearShape& shape,
                      const std::string& alias = {});
  /// Splits the fused experts tensor `stack` into separate modules, each of the given shape.
  std::vector<StoredLinear> stacked(const std::string& stack, const LinearShape& shape,
                                    ExpertStacking stacking, const std::string& alias);
  /// Finds the LM head, which never has a bias.
  StoredLinear lm_head(const std::string& module, const LinearShape& shape);
  /// Returns how the LM head's input is quantized. `used` is the LM head's weight, which is the
  /// embedding's if they are tied.
  std::optional<StoredFakeQuant> lm_head_input_rule(const std::string& module,
                                                    const StoredWeight& used);
  /// Returns how the checkpoint quantizes the KV cache, if it does. `which` is "k" or "v".
  std::optional<StoredFakeQuant> kv_cache_rule(const std::string& attention,
                                               const std::string& which);

  bool equal(const StoredWeight& first, const StoredWeight& second) const;
  /// Throws an error saying that an expert's weight has a different format than the first expert's.
  [[noreturn]] void reject_unlike(const StoredWeight& found, const StoredWeight& first) const;
  /// Returns the modules whose tensors were never looked up. Only multimodal towers and
  /// `ModelConfig::skipped` modules may be unused. Any other unused tensor is an error, because
  /// ignoring it could change the model's output.
  std::vector<UnusedModule> unused_modules() const;

 private:
  // These functions take the names in the checkpoint's files.
  const TensorInfo& require(const std::string& name);
  const TensorInfo& require_plain(const std::string& name, const Dimensions& dimensions);
  StoredWeight weight(const std::string& name, const Dimensions& dimensions,
                      const ModuleFormat& format);
  std::vector<StoredWeight> stacked_weights(const std::string& name, const LinearShape& shape,
                                            ExpertStacking stacking, const ModuleFormat& format);
  /// Returns how an activation is quantized. For fused experts, there is one entry for each weight.
  /// `stem` is the name of the scale tensor without "_scale".
  std::vector<StoredFakeQuant> rules(const ActivationFormat& format, const std::string& stem,
                                     ExpertStacking stacking = {1});
  std::string input_stem(std::string_view prefix) const;
  void mark_used(const StoredWeight& found);

  ModuleFormat format_of(const std::string& module, std::string_view module_class,
                         const std::string& alias = {}) const;

  const ModelConfig& config_;
  const Checkpoint& checkpoint_;
  QuantizationConfig quantization_;
  TensorNames names_;
  std::unordered_set<const TensorInfo*> used_;
};

}  // namespace shardfit
