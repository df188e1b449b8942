// Reads the `config.json` of an unknown architecture.

#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "base/limits.h"
#include "checkpoint/tensor_roles.h"
#include "model/graph/graph.h"

namespace shardfit {

/// The config of any architecture. A setting may be missing, and its key differs between
/// architectures.
class HfConfig {
 public:
  explicit HfConfig(const JsonField& config);

  const JsonField& root() const { return root_; }
  const std::string& type() const { return type_; }
  /// Returns the name of the class that saved the checkpoint, or an empty string.
  const std::string& architecture() const { return architecture_; }
  /// Whether the `architecture` class predicts the next token. True if the config names no class.
  bool generates() const;
  bool is_encoder_decoder() const { return root_["is_encoder_decoder"].boolean_or(false); }
  bool may_tie() const;

  /// Looks up `keys` in the text model's config, and returns the first value found. Returns
  /// `absent` if there is none. A value that is not a positive number, such as a per-layer list,
  /// gives 0. A value above `maximum` is an error.
  int64_t count(Words keys, int64_t maximum, int64_t absent = 0) const;
  /// The next five functions return 0 if the config does not give the value.
  int64_t hidden() const;
  int64_t layers() const { return count({"num_hidden_layers"}, limits::kLayers); }
  int64_t vocabulary() const { return count({"vocab_size"}, limits::kVocabulary); }
  int64_t context_limit() const;
  int64_t top_k() const;

  /// Whether `layer_types` marks the layer as having a recurrent state.
  bool is_recurrent(int64_t layer) const { return layer_type(layer) == "linear_attention"; }
  /// Whether the layer uses another layer's attention weights, as in Zamba.
  bool shares_attention(int64_t layer) const;
  /// Whether the layer can have its own KV cache, according to the config.
  bool may_cache(int64_t layer) const;
  /// Whether attention caches one latent vector for all heads (MLA).
  bool uses_mla() const { return mla_rank() > 0; }
  /// Returns the KV cache shape of an attention layer, if the config determines it.
  std::optional<LayerState> cache_of(int64_t layer) const;

 private:
  int64_t mla_rank() const { return count({"kv_lora_rank"}, limits::kWidth); }
  int64_t kv_heads(int64_t query_heads) const;
  /// Reads a size that differs between Gemma 4's layers. `key` is its name in `per_layer_config`.
  /// Otherwise `global_key` gives the size for all full-attention layers.
  int64_t per_layer_size(int64_t layer, std::string_view key, std::string_view global_key,
                         int64_t maximum, int64_t fallback) const;
  std::string layer_type(int64_t layer) const;
  int64_t window_of(int64_t layer) const;

  JsonField root_;
  JsonField text_;  // The nested config of the text model or decoder, or else the root.
  std::string type_;
  std::string architecture_;
};

}  // namespace shardfit
