// Gemma 2, and the settings that later Gemma versions share with it.

#include <cmath>

#include "model/family.h"

namespace shardfit::family {

float read_cap(const JsonField& field, float fallback) {
  return field.present() && !field.given() ? 0 : read_positive(field, fallback);
}

void read_gemma_blocks(const JsonField& config, float logit_cap, Spec& spec) {
  spec.gate = read_gate(config["hidden_activation"], "gelu_pytorch_tanh");
  read_attention_bias(config, false, spec);
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.hidden));
  spec.logit_cap = read_cap(config["final_logit_softcapping"], logit_cap);
  spec.names.norm_after_attention = "post_attention_layernorm";
  spec.names.mlp_norm = "pre_feedforward_layernorm";
  spec.names.norm_after_mlp = "post_feedforward_layernorm";
}

Spec read_gemma(const JsonField& config, int64_t vocabulary, int64_t max_positions,
                float logit_cap) {
  Spec spec = read_decoder(config, {.vocabulary = vocabulary,
                                    .hidden = 2304,
                                    .ffn = 9216,
                                    .layers = 26,
                                    .heads = 8,
                                    .kv_heads = 4,
                                    .head_dim = 256,
                                    .max_positions = max_positions,
                                    .tied = true,
                                    .padding = 0});
  require_false(config["use_bidirectional_attention"]);
  read_gemma_blocks(config, logit_cap, spec);
  const float scale = 1 / std::sqrt(read_positive(config["query_pre_attn_scalar"], 256));
  for (LayerSpec& layer : spec.layers) layer.attention_scale = scale;
  spec.norm.unit_offset = true;
  return spec;
}

Spec gemma2(const JsonField& config) {
  Spec spec = read_gemma(config, 256'000, 8192, 30);
  add_rotary({config, 10'000}, spec);
  assign_windows(config, read_window(config), {.period = 2}, spec);
  spec.attention_cap = read_cap(config["attn_logit_softcapping"], 50);
  return spec;
}

}  // namespace shardfit::family
