#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "base/numeric.h"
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

/// The weights that an adapter was trained on. PEFT warns of unknown keys in a config, so this lies
/// in the metadata of the adapter's safetensors file.
struct AdapterBase {
  std::string digest;
  // The flags that quantized the weights while they were loaded.
  std::string quantize;
  std::string quantize_head;
  std::optional<int64_t> group_size;
  std::vector<TokenId> end_tokens;  ///< Those that ended the answers in its data set.

  Json::Object metadata() const;
  /// Such as "--quantize W4A16". It is empty if nothing was quantized.
  std::string flags() const;
};

/// A LoRA adapter as PEFT stores it. A new one has only a config.
struct AdapterFiles {
  static constexpr const char* kWeightsFile = "adapter_model.safetensors";
  static constexpr std::string_view kPrefix = "base_model.model.";

  /// `shard` is the number that its tensors are to give as their file's.
  static AdapterFiles open(hub::Source& source, int shard);

  /// PEFT's own adapters have no such record.
  std::optional<AdapterBase> base() const;

  AdapterConfig config;
  std::shared_ptr<const File> file;
  std::map<std::string, TensorInfo> tensors;  ///< By their names without `kPrefix`.
};

}  // namespace shardfit
