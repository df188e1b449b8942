// Maps the names that transformers uses in memory to the names in a checkpoint's files.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

class TensorNames {
 public:
  TensorNames(const ModelConfig& config, const Checkpoint& checkpoint);

  /// Returns the stored name of a module or tensor.
  std::string stored(const std::string& name) const;
  /// Whether any stored name begins with `prefix`.
  bool has_any(const std::string& prefix) const;
  /// Returns every name that `quantization_config` may use for a module, the stored name first.
  std::vector<std::string> spellings(const std::string& module) const;
  /// Returns the multimodal tower or `ModelConfig::skipped` module that contains a stored tensor.
  /// The result's `bytes` is left at 0.
  std::optional<UnusedModule> unused_module_of(std::string_view tensor) const;
  bool is_buffer(std::string_view tensor) const;

 private:
  const ModelConfig& config_;
  const Checkpoint& checkpoint_;
  std::string base_prefix_;  ///< Both prefixes include their final dot.
  std::string stored_base_prefix_;
  std::string stored_lm_head_ = ModuleNames::kLmHead;
  bool renames_mlp_ = false;
};

}  // namespace shardfit
