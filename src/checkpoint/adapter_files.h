#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "hub/source.h"

namespace shardfit {

/// PEFT's `adapter_config.json`, for LoRA. An option that changes the arithmetic in another way is
/// refused by name.
class AdapterConfig {
 public:
  static constexpr const char* kFile = "adapter_config.json";

  AdapterConfig(Json document, std::string where);
  /// Of a new adapter. `conv1d` says that the model's layers store inputs by outputs.
  AdapterConfig(int64_t rank, double alpha, const std::vector<std::string>& targets, bool conv1d,
                const std::string& base_model);

  const Json& document() const { return document_; }
  JsonField field(std::string_view key) const { return JsonField(document_, where_)[key]; }

  /// Whether PEFT would give the module an adapter.
  bool targets(const std::string& module) const;
  int64_t rank(const std::string& module) const;
  /// What the product of a module's two weights is multiplied by.
  float scale(const std::string& module) const;

 private:
  JsonField setting(const char* usual, const char* patterns, const std::string& module) const;

  Json document_;
  std::string where_;
};

/// Whether an entry of a list of targets names a module: all of it, or its last segments.
bool ends_with_segments(std::string_view module, std::string_view ending);

/// A LoRA adapter as PEFT stores it. A new one has only a config.
struct AdapterFiles {
  static constexpr const char* kWeightsFile = "adapter_model.safetensors";
  static constexpr std::string_view kPrefix = "base_model.model.";

  /// `shard` is the number that its tensors are to give as their file's.
  static AdapterFiles open(hub::Source& source, int shard);

  AdapterConfig config;
  std::shared_ptr<const File> file;
  std::map<std::string, TensorInfo> tensors;  ///< By their names without `kPrefix`.
};

}  // namespace shardfit
