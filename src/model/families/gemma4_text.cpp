// The text models of Gemma 4, with shared KV caches, per-layer inputs and an optional MoE.

#include <map>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/families/family.h"

namespace shardfit::family {
namespace {

// transformers saves `per_layer_config`, and then ignores the older `global_head_dim` and
// `num_global_key_value_heads`.
void read_heads_by_layer(const JsonField& json, ModelConfig& config) {
  const bool values_are_keys = json["attention_k_eq_v"].boolean_or(false);
  const JsonField overrides = json["per_layer_config"];
  for (LayerConfig& layer : config.layers) {
    if (layer.window > 0) continue;
    layer.values_are_keys = values_are_keys;
    if (overrides.present()) continue;
    layer.head_dim = read_head_dim(json["global_head_dim"], 512);
    if (const JsonField heads = json["num_global_key_value_heads"];
        values_are_keys && heads.given()) {
      layer.kv_heads = read_kv_heads(heads, 0, layer.query_heads);
    }
  }
  if (!overrides.given()) return;
  for (const auto& [number, own] : overrides.members()) {
    const int64_t index = parse_integer(number).value_or(-1);
    if (index < 0 || index >= std::ssize(config.layers)) own.reject("is for no layer of the model");
    LayerConfig& layer = config.layers[index];
    for (const auto& [key, value] : own.members()) {
      if (key == "head_dim") {
        layer.head_dim = read_head_dim(value, layer.head_dim);
      } else if (key == "num_key_value_heads") {
        layer.kv_heads = read_kv_heads(value, 0, layer.query_heads);
      } else {
        value.reject("cannot differ by layer; only 'head_dim' and 'num_key_value_heads' can");
      }
    }
  }
}

Rotary read_rotary(const JsonField& json, const LayerConfig& layer, int64_t max_positions) {
  const JsonField nested = json["rope_parameters"];
  const JsonField given = nested[layer.window > 0 ? "sliding_attention" : "full_attention"];
  if (nested.given() && !given.given()) given.reject("is needed for the layers of that type");
  RotarySettings settings(json, given, given["rope_theta"], layer.window > 0 ? 10'000 : 1'000'000);
  settings.original_length = 0;
  if (!nested.given() && layer.window == 0) {
    settings.kind = "proportional";
    settings.default_fraction = 0.25;
  }
  return {settings, layer.head_dim, max_positions};
}

/// Gives each layer type its RoPE, and points each of the last `num_kv_shared_layers` layers at the
/// KV cache of an earlier layer of the same type.
void link_layers(const JsonField& json, ModelConfig& config) {
  const int64_t count = std::ssize(config.layers);
  const JsonField shared = json["num_kv_shared_layers"];
  const int64_t first_shared = count - shared.integer_or(0, 0, count);
  const bool double_wide_mlp = json["use_double_wide_mlp"].boolean_or(false);
  std::map<int64_t, int> last_of_window;
  for (int i = 0; i < count; ++i) {
    LayerConfig& layer = config.layers[i];
    const auto [earlier, is_first] = last_of_window.try_emplace(layer.window, i);
    if (is_first) {
      if (i >= first_shared)
        shared.reject(fmt::format("leaves layer {} no earlier one of its type", i));
      layer.rotary = static_cast<int>(config.rotaries.size());
      config.rotaries.push_back(read_rotary(json, layer, config.context_limit));
    }
    const LayerConfig& same_type = config.layers[earlier->second];
    if (layer.head_dim != same_type.head_dim ||
        (i >= first_shared && layer.kv_heads != same_type.kv_heads)) {
      json["per_layer_config"].reject(
          fmt::format("gives layers {} and {} different heads, though they are of one type",
                      earlier->second, i));
    }
    layer.rotary = same_type.rotary;
    if (i < first_shared) {
      earlier->second = i;
      continue;
    }
    layer.kv_source = earlier->second;
    if (double_wide_mlp) layer.ffn *= 2;
    for (const char* ending : {"proj", "norm", "scale", "zero_point"}) {
      for (const char side : {'k', 'v'})
        config.skipped.insert(fmt::format("layers.{}.self_attn.{}_{}", i, side, ending));
    }
  }
}

void add_parallel_experts(const JsonField& json, ModelConfig& config) {
  for (const char* key : {"num_experts", "top_k_experts", "moe_intermediate_size"}) {
    if (!json[key].given()) json[key].reject("is needed with 'enable_moe_block'");
  }
  read_experts(json, 1, 1, config, 1, {.count = "num_experts", .top_k = "top_k_experts"});
  const int64_t ffn = read_width(json["moe_intermediate_size"], 0);
  for (LayerConfig& layer : config.layers) layer.dense_ffn = std::exchange(layer.ffn, ffn);
  config.shared_mlp = SharedMlp::parallel;
  if (config.gate == Epilogue::gelu_gate) config.gating = kGeluGlu;
  config.names.router = "router";
  config.builtin_tp_plan.insert(config.builtin_tp_plan.end(),
                                {{"layers.*.experts.gate_up_proj", "packed_colwise"},
                                 {"layers.*.experts.down_proj", "rowwise"}});
}

ModelConfig read_gemma4_decoder(const JsonField& json, int64_t default_positions,
                                int64_t default_window) {
  ModelConfig config = read_decoder(json, gemma_defaults(262'144, 30, default_positions),
                                    {.reads_per_layer_config = true});
  // Image tokens may attend to each other in both directions, but only text is run.
  if (const JsonField bidirectional = json["use_bidirectional_attention"];
      bidirectional.string_or("vision") != "vision") {
    bidirectional.reject("must be null or 'vision'");
  }
  read_gemma_blocks(json, 0, config);
  config.value_norm = config.has_layer_scalar = true;
  for (LayerConfig& layer : config.layers) {
    layer.qk_norm = true;
    layer.attention_scale = 1;
  }
  const int64_t window = read_window(json, default_window);
  if (window == 0) json["sliding_window"].reject("must be a number");
  assign_windows(json, window, {.period = 6}, config);
  config.layers.back().window = 0;  // As in transformers, whatever the config says.
  read_heads_by_layer(json, config);
  link_layers(json, config);
  return config;
}

}  // namespace

ModelConfig gemma4_unified_text(const JsonField& json) {
  return read_gemma4_decoder(json, 262'144, 1024);
}

ModelConfig gemma4_text(const JsonField& json) {
  ModelConfig config = read_gemma4_decoder(json, 131'072, 512);
  if (json["enable_moe_block"].boolean_or(false)) add_parallel_experts(json, config);

  config.per_layer_width = json["hidden_size_per_layer_input"].integer_or(256, 0, 4096);
  if (config.per_layer_width == 0) return config;
  config.per_layer_vocabulary =
      json["vocab_size_per_layer_input"].integer_or(262'144, 1, limits::kVocabulary);
  if (config.per_layer_vocabulary < config.vocabulary) {
    json["vocab_size_per_layer_input"].reject("must not be below 'vocab_size'");
  }
  for (LayerConfig& layer : config.layers) layer.sublayers.push_back(Sublayer::per_layer_input);
  config.builtin_tp_plan.emplace_back("embed_tokens_per_layer", "embedding_rowwise");
  return config;
}

}  // namespace shardfit::family
