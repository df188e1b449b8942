// The text models of Gemma 4, with shared KV caches, per-layer inputs and an optional MoE.

#include <map>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/family.h"

namespace shardfit::family {
namespace {

// transformers saves `per_layer_config`, and then ignores the older `global_head_dim` and
// `num_global_key_value_heads`.
void read_heads_by_layer(const JsonField& config, Spec& spec) {
  const bool values_are_keys = config["attention_k_eq_v"].boolean_or(false);
  const JsonField overrides = config["per_layer_config"];
  for (LayerSpec& layer : spec.layers) {
    if (layer.window > 0) continue;
    layer.values_are_keys = values_are_keys;
    if (overrides.present()) continue;
    layer.head_dim = read_head_dim(config["global_head_dim"], 512);
    if (const JsonField heads = config["num_global_key_value_heads"];
        values_are_keys && heads.given()) {
      layer.kv_heads = read_kv_heads(heads, 0, layer.query_heads);
    }
  }
  if (!overrides.given()) return;
  for (const auto& [number, own] : overrides.members()) {
    const int64_t index = parse_integer(number).value_or(-1);
    if (index < 0 || index >= std::ssize(spec.layers)) own.reject("is for no layer of the model");
    LayerSpec& layer = spec.layers[index];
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

Rotary read_rotary(const JsonField& config, const LayerSpec& layer, int64_t max_positions) {
  const JsonField nested = config["rope_parameters"];
  const JsonField given = nested[layer.window > 0 ? "sliding_attention" : "full_attention"];
  if (nested.given() && !given.given()) given.reject("is needed for the layers of that type");
  RotarySettings settings(config, given, given["rope_theta"],
                          layer.window > 0 ? 10'000 : 1'000'000);
  settings.original_length = 0;
  if (!nested.given() && layer.window == 0) {
    settings.kind = "proportional";
    settings.usual_fraction = 0.25;
  }
  return {settings, layer.head_dim, max_positions};
}

/// Gives each layer type its RoPE, and points each of the last `num_kv_shared_layers` layers at the
/// KV cache of an earlier layer of the same type.
void link_layers(const JsonField& config, Spec& spec) {
  const int64_t count = std::ssize(spec.layers);
  const JsonField shared = config["num_kv_shared_layers"];
  const int64_t first_shared = count - shared.integer_or(0, 0, count);
  const bool doubles = config["use_double_wide_mlp"].boolean_or(false);
  std::map<int64_t, int> last_of_window;
  for (int i = 0; i < count; ++i) {
    LayerSpec& layer = spec.layers[i];
    const auto [earlier, is_first] = last_of_window.try_emplace(layer.window, i);
    if (is_first) {
      if (i >= first_shared)
        shared.reject(fmt::format("leaves layer {} no earlier one of its type", i));
      layer.rotary = static_cast<int>(spec.rotaries.size());
      spec.rotaries.push_back(read_rotary(config, layer, spec.context_limit));
    }
    const LayerSpec& alike = spec.layers[earlier->second];
    if (layer.head_dim != alike.head_dim ||
        (i >= first_shared && layer.kv_heads != alike.kv_heads)) {
      config["per_layer_config"].reject(
          fmt::format("gives layers {} and {} different heads, though they are of one type",
                      earlier->second, i));
    }
    layer.rotary = alike.rotary;
    if (i < first_shared) {
      earlier->second = i;
      continue;
    }
    layer.kv_source = earlier->second;
    if (doubles) layer.ffn *= 2;
    for (const char* ending : {"proj", "norm", "scale", "zero_point"}) {
      for (const char side : {'k', 'v'})
        spec.skipped.insert(fmt::format("layers.{}.self_attn.{}_{}", i, side, ending));
    }
  }
}

void add_parallel_experts(const JsonField& config, Spec& spec) {
  for (const char* key : {"num_experts", "top_k_experts", "moe_intermediate_size"}) {
    if (!config[key].given()) config[key].reject("is needed with 'enable_moe_block'");
  }
  read_experts(config, 1, 1, spec, 1, {.count = "num_experts", .chosen = "top_k_experts"});
  const int64_t ffn = read_width(config["moe_intermediate_size"], 0);
  for (LayerSpec& layer : spec.layers) layer.dense_ffn = std::exchange(layer.ffn, ffn);
  spec.shared_mlp = SharedMlp::parallel;
  if (spec.gate == Epilogue::gelu_gate) spec.gating = kGeluGlu;
  spec.names.router = "router";
  spec.builtin_tp_plan.insert(spec.builtin_tp_plan.end(),
                              {{"layers.*.experts.gate_up_proj", "packed_colwise"},
                               {"layers.*.experts.down_proj", "rowwise"}});
}

Spec read_blocks(const JsonField& config, int64_t usual_positions, int64_t usual_window) {
  Spec spec = read_decoder(config,
                           {.vocabulary = 262'144,
                            .hidden = 2304,
                            .ffn = 9216,
                            .layers = 30,
                            .heads = 8,
                            .kv_heads = 4,
                            .head_dim = 256,
                            .max_positions = usual_positions,
                            .tied = true,
                            .padding = 0},
                           {.layers_differ = true});
  // Image tokens may attend to each other in both directions, but only text is run.
  if (const JsonField both_ways = config["use_bidirectional_attention"];
      both_ways.string_or("vision") != "vision") {
    both_ways.reject("must be null or 'vision'");
  }
  read_gemma_blocks(config, 0, spec);
  spec.norms_values = spec.scales_layers = true;
  for (LayerSpec& layer : spec.layers) {
    layer.qk_norm = true;
    layer.attention_scale = 1;
  }
  const int64_t window = read_window(config, usual_window);
  if (window == 0) config["sliding_window"].reject("must be a number");
  assign_windows(config, window, {.period = 6}, spec);
  spec.layers.back().window = 0;  // As in transformers, whatever the config says.
  read_heads_by_layer(config, spec);
  link_layers(config, spec);
  return spec;
}

}  // namespace

Spec gemma4_unified_text(const JsonField& config) {
  return read_blocks(config, 262'144, 1024);
}

Spec gemma4_text(const JsonField& config) {
  Spec spec = read_blocks(config, 131'072, 512);
  if (config["enable_moe_block"].boolean_or(false)) add_parallel_experts(config, spec);

  spec.per_layer_width = config["hidden_size_per_layer_input"].integer_or(256, 0, 4096);
  if (spec.per_layer_width == 0) return spec;
  spec.per_layer_vocabulary =
      config["vocab_size_per_layer_input"].integer_or(262'144, 1, limits::kVocabulary);
  if (spec.per_layer_vocabulary < spec.vocabulary) {
    config["vocab_size_per_layer_input"].reject("must not be below 'vocab_size'");
  }
  spec.builtin_tp_plan.emplace_back("embed_tokens_per_layer", "embedding_rowwise");
  return spec;
}

}  // namespace shardfit::family
