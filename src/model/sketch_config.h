#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "checkpoint/roles.h"
#include "model/description.h"

namespace shardfit {

/// The config of any architecture, whose keys have many spellings and may be missing.
class AnyConfig {
 public:
  explicit AnyConfig(const JsonField& config);

  const JsonField& root() const { return root_; }
  const std::string& type() const { return type_; }
  /// The class that saved the checkpoint, or empty.
  const std::string& architecture() const { return architecture_; }
  /// Whether that class predicts the next token. One that is not named is taken to.
  bool generates() const;
  bool is_encoder_decoder() const { return root_["is_encoder_decoder"].boolean_or(false); }
  bool may_tie() const;

  /// The first of the text model's `keys` that is given, else `absent`. A value that is no positive
  /// integer, such as a list by layer, comes to 0; one above `highest` is refused.
  int64_t count(Words keys, int64_t highest, int64_t absent = 0) const;
  /// These are 0 where the config does not tell.
  int64_t hidden() const;
  int64_t layers() const;
  int64_t vocabulary() const;
  int64_t context_limit() const;
  int64_t chosen_experts() const;

  /// Whether `layer_types` gives a layer a state of a fixed size.
  bool is_recurrent(int64_t layer) const { return layer_type(layer) == "linear_attention"; }
  /// Whether a layer attends with weights that another layer stores, as in Zamba.
  bool shares_attention(int64_t layer) const;
  /// Whether the config lets a layer keep keys and values of its own.
  bool may_cache(int64_t layer) const;
  /// Whether attention caches one compressed vector for all heads.
  bool has_latent_cache() const { return latent_rank() > 0; }
  /// What a layer with attention keeps, if the config tells.
  std::optional<LayerState> cache_of(int64_t layer) const;

 private:
  int64_t latent_rank() const;
  int64_t kv_heads(int64_t query_heads) const;
  /// A size that Gemma 4 sets for each layer, or for all those without a window.
  int64_t of_layer(int64_t layer, std::string_view key, std::string_view global_key,
                   int64_t highest, int64_t usual) const;
  std::string layer_type(int64_t layer) const;
  int64_t window_of(int64_t layer) const;

  JsonField root_;
  JsonField text_;  // That of the text model or the decoder, in a wrapper; else the root.
  std::string type_;
  std::string architecture_;
};

}  // namespace shardfit
