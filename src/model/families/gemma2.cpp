// Gemma 2, and the settings that later Gemma versions share with it.

#include <cmath>

#include "model/families/family.h"

namespace shardfit::family {
namespace {

/// Returns `fallback` if the field is absent, and 0 if it is null.
float read_soft_cap(const JsonField& field, float fallback) {
  return field.present() && !field.given() ? 0 : read_positive(field, fallback);
}

}  // namespace

Defaults gemma_defaults(int64_t vocabulary, int64_t layers, int64_t max_positions) {
  return {.vocabulary = vocabulary,
          .hidden = 2304,
          .ffn = 9216,
          .layers = layers,
          .heads = 8,
          .kv_heads = 4,
          .head_dim = 256,
          .max_positions = max_positions,
          .tied = true,
          .pad_token_id = 0};
}

void read_gemma_blocks(const JsonField& json, float logit_cap, ModelConfig& config) {
  config.gate = read_gate(json["hidden_activation"], "gelu_pytorch_tanh");
  read_attention_bias(json, false, config);
  config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
  config.logit_cap = read_soft_cap(json["final_logit_softcapping"], logit_cap);
  config.names.norm_after_attention = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.norm_after_mlp = "post_feedforward_layernorm";
}

ModelConfig read_gemma(const JsonField& json, int64_t vocabulary, int64_t max_positions,
                       float logit_cap) {
  ModelConfig config = read_decoder(json, gemma_defaults(vocabulary, 26, max_positions));
  require_false(json["use_bidirectional_attention"]);
  read_gemma_blocks(json, logit_cap, config);
  const float scale = 1 / std::sqrt(read_positive(json["query_pre_attn_scalar"], 256));
  for (LayerConfig& layer : config.layers) layer.attention_scale = scale;
  config.norm.unit_offset = true;
  return config;
}

ModelConfig gemma2(const JsonField& json) {
  ModelConfig config = read_gemma(json, 256'000, 8192, 30);
  add_rotary({json, 10'000}, config);
  assign_windows(json, read_window(json), {.period = 2}, config);
  config.attention_cap = read_soft_cap(json["attn_logit_softcapping"], 50);
  return config;
}

}  // namespace shardfit::family
