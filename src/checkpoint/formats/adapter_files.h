// Reads the config and the tensor headers of a LoRA adapter in PEFT's format.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "base/numeric.h"
#include "checkpoint/safetensors/header.h"
#include "hub/source.h"

namespace shardfit {

/// PEFT's `adapter_config.json` for LoRA. An unsupported option that would change the model's
/// output is rejected by name.
class AdapterConfig {
 public:
  static constexpr const char* kFile = "adapter_config.json";

  AdapterConfig(Json document, std::string where);
  /// Creates the config of a new adapter. `conv1d` means that the model stores its weights as
  /// [inputs, outputs], like GPT-2.
  AdapterConfig(int64_t rank, double alpha, const std::vector<std::string>& target_modules,
                bool conv1d, const std::string& base_model);

  const Json& document() const { return document_; }
  JsonField field(std::string_view key) const { return JsonField(document_, where_)[key]; }

  /// Whether PEFT would add an adapter to the module.
  bool targets_module(const std::string& module) const;
  int64_t rank(const std::string& module) const;
  /// Returns the factor on the module's B * A: alpha / rank, or alpha / sqrt(rank) with rsLoRA.
  float scale(const std::string& module) const;

 private:
  JsonField module_setting(const char* default_key, const char* patterns_key,
                           const std::string& module) const;

  Json document_;
  std::string where_;
};

/// Whether `ending` is the module's whole name or its last dotted segments. PEFT matches the
/// entries of `target_modules` this way.
bool ends_with_segments(std::string_view module, std::string_view ending);

/// Identifies the base weights that an adapter was trained on. PEFT warns about unknown config
/// keys, so this record is stored in the metadata of the adapter's safetensors file.
struct AdapterBaseModel {
  std::string digest;
  // The flags that quantized the base weights at load time.
  std::string quantize;
  std::string quantize_head;
  std::optional<int64_t> group_size;
  std::vector<TokenId> end_tokens;  ///< Tokens that ended the answers in the training data.

  Json::Object metadata() const;
  /// Returns text such as "--quantize W4A16", or an empty string if nothing was quantized.
  std::string flags() const;
};

/// A LoRA adapter as PEFT stores it. A new adapter has only a config.
struct AdapterFiles {
  static constexpr const char* kWeightsFile = "adapter_model.safetensors";
  static constexpr std::string_view kPrefix = "base_model.model.";

  /// Opens an adapter. `shard` becomes the `TensorInfo::shard` of the adapter's tensors. It is the
  /// next index after the base model's shards.
  static AdapterFiles open(std::shared_ptr<hub::Source> source, int shard);

  AdapterConfig config;
  std::shared_ptr<const File> file;
  std::map<std::string, TensorInfo> tensors;  ///< Keyed by name, without `kPrefix`.
  std::shared_ptr<hub::Source> source;
  /// The base weights that the adapter was trained on. `base.digest` is empty if PEFT wrote the
  /// adapter.
  AdapterBaseModel base;
};

}  // namespace shardfit
