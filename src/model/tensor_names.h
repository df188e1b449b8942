#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Relates the names that transformers has in memory to those in one checkpoint's files.
class TensorNames {
 public:
  TensorNames(const Spec& spec, const Checkpoint& checkpoint);

  /// Of a module or a tensor.
  std::string stored(const std::string& name) const;
  /// Whether a stored name begins so.
  bool has_any(const std::string& prefix) const;
  /// All that `quantization_config` may call a module, the stored name first.
  std::vector<std::string> spellings(const std::string& module) const;
  /// The skipped module or the wrapper's child in which a stored tensor lies, without its size.
  std::optional<IdleModule> idle_module_of(std::string_view tensor) const;
  bool is_buffer(std::string_view tensor) const;

 private:
  const Spec& spec_;
  const Checkpoint& checkpoint_;
  std::string body_;  ///< With its dot, as are the others.
  std::string stored_body_;
  std::string before_head_;
  bool renames_mlp_ = false;
};

}  // namespace shardfit
