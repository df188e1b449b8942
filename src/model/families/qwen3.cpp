// Qwen3: Llama's layout with QK norm.

#include "model/family.h"

namespace shardfit::family {

Spec qwen3(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 151'936,
                                    .hidden = 4096,
                                    .ffn = 22'016,
                                    .kv_heads = 32,
                                    .head_dim = 128,
                                    .max_positions = 32'768});
  spec.gate = read_gate(config["hidden_act"]);
  add_rotary({config, 10'000}, spec);
  read_attention_bias(config, false, spec);
  for (LayerSpec& layer : spec.layers) layer.qk_norm = true;
  assign_qwen_windows(config, spec);
  return spec;
}

}  // namespace shardfit::family
