#include "model/generic/hf_config.h"

#include "base/error.h"

namespace shardfit {
namespace {

JsonField text_config(const JsonField& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "decoder"}) {
    if (config[key].is<Json::Object>()) return config[key];
  }
  return config;
}

std::string first_architecture(const JsonField& listed) {
  if (!listed.given()) return "";
  const std::vector<JsonField> names = listed.items();
  return names.empty() ? "" : names.front().string();
}

int64_t count_in(const JsonField& settings, Words keys, int64_t maximum, int64_t absent) {
  for (const std::string_view key : keys) {
    const JsonField field = settings[key];
    if (!field.given()) continue;
    const bool is_positive = (field.is<int64_t>() || field.is<double>()) && field.number() > 0;
    return is_positive ? field.integer(1, maximum) : 0;
  }
  return absent;
}

std::string name_at(const JsonField& list, int64_t index) {
  const auto* names = list.given() ? list.json().get_if<Json::Array>() : nullptr;
  if (names == nullptr || index >= std::ssize(*names)) return "";
  const auto* name = (*names)[index].get_if<std::string>();
  return name == nullptr ? "" : *name;
}

}  // namespace

HfConfig::HfConfig(const JsonField& config)
    : root_(config),
      text_(text_config(config)),
      type_(config["model_type"].string()),
      architecture_(first_architecture(config["architectures"])) {}

bool HfConfig::generates() const {
  return architecture_.empty() ||
         contains_any(architecture_, {"CausalLM", "LMHead", "ConditionalGeneration", "MTModel"});
}

bool HfConfig::may_tie() const {
  constexpr const char* kKey = "tie_word_embeddings";
  return root_[kKey].boolean_or(text_[kKey].boolean_or(true));
}

int64_t HfConfig::count(Words keys, int64_t maximum, int64_t absent) const {
  return count_in(text_, keys, maximum, absent);
}

int64_t HfConfig::hidden() const {
  return count({"hidden_size", "n_embd", "n_embed", "d_model", "dim"}, limits::kWidth);
}

int64_t HfConfig::context_limit() const {
  const int64_t limit = count({"max_position_embeddings", "n_positions", "max_target_positions",
                               "max_seq_len", "seq_length"},
                              INT64_MAX);
  return std::min(limit, limits::kContext);
}

int64_t HfConfig::top_k() const {
  return count({"num_experts_per_tok", "num_experts_per_token", "experts_per_token",
                "top_k_experts", "moe_topk", "moe_top_k", "moe_k"},
               limits::kHeads);
}

std::string HfConfig::layer_type(int64_t layer) const {
  return name_at(text_["layer_types"], layer);
}

bool HfConfig::shares_attention(int64_t layer) const {
  return name_at(text_["layers_block_type"], layer) == "hybrid";
}

bool HfConfig::may_cache(int64_t layer) const {
  const int64_t sharing = count({"num_kv_shared_layers"}, limits::kLayers);
  return !is_recurrent(layer) && (sharing == 0 || layer < layers() - sharing);
}

int64_t HfConfig::window_of(int64_t layer) const {
  const int64_t window = count({"sliding_window"}, INT64_MAX);
  if (const std::string kind = layer_type(layer); !kind.empty()) {
    if (kind == "chunked_attention") return count({"attention_chunk_size"}, INT64_MAX);
    return contains_any(kind, {"sliding"}) ? window : 0;
  }
  // Each family has its own default. Unless the config says which layers have a sliding window,
  // full attention is assumed.
  const int64_t period = count({"sliding_window_pattern"}, limits::kLayers);
  return period == 0 || (layer + 1) % period == 0 ? 0 : window;
}

int64_t HfConfig::kv_heads(int64_t query_heads) const {
  // The first Falcon configs give as many KV heads as query heads, but those models have one.
  if (text_["multi_query"].boolean_or(false) &&
      !text_["new_decoder_architecture"].boolean_or(false)) {
    return 1;
  }
  return count({"num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"},
               limits::kHeads, query_heads);
}

int64_t HfConfig::per_layer_size(int64_t layer, std::string_view key, std::string_view global_key,
                                 int64_t maximum, int64_t fallback) const {
  if (const JsonField layers = text_["per_layer_config"]; layers.is<Json::Object>()) {
    for (const int digits : {1, 2, 3}) {
      const JsonField own = layers[fmt::format("{:0{}}", layer, digits)];
      if (own.given()) return count_in(own, {key}, maximum, fallback);
    }
  }
  return layer_type(layer) == "full_attention" ? count({global_key}, maximum, fallback) : fallback;
}

std::optional<LayerState> HfConfig::cache_of(int64_t layer) const {
  // The cache of other kinds of attention need not grow by a fixed size for each token.
  if (text_["compress_ratios"].given() ||
      !is_one_of(layer_type(layer), {"", "attention", "full_attention", "sliding_attention",
                                     "chunked_attention", "indexed_attention", "hybrid"})) {
    return std::nullopt;
  }
  // Keys and values have the same width in a `LayerState`, so each gets half of their total.
  LayerState state{.heads = 1};
  if (uses_mla()) {
    state.head_dim = ceil_div(mla_rank() + count({"qk_rope_head_dim"}, limits::kWidth), 2);
  } else {
    const int64_t heads = count({"decoder_attention_heads", "num_attention_heads", "n_head",
                                 "n_heads", "num_heads", "attention_heads"},
                                limits::kHeads);
    if (heads == 0) return std::nullopt;
    const int64_t fallback = count({"head_dim", "attention_head_dim", "d_kv", "kv_channels"},
                                   limits::kWidth, hidden() / heads);
    const int64_t keys =
        per_layer_size(layer, "head_dim", "global_head_dim", limits::kWidth, fallback);
    state.heads = per_layer_size(layer, "num_key_value_heads", "num_global_key_value_heads",
                                 limits::kHeads, kv_heads(heads));
    state.head_dim = ceil_div(keys + count({"v_head_dim"}, limits::kWidth, keys), 2);
    if (state.heads == 0 || keys == 0) return std::nullopt;
  }
  if (const int64_t window = window_of(layer); window < limits::kContext) state.window = window;
  return state;
}

}  // namespace shardfit
