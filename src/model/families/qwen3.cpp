// Qwen3: Llama's layout with QK norm.

#include "model/families/family.h"

namespace shardfit::family {

ModelConfig qwen3(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 151'936,
                                           .hidden = 4096,
                                           .ffn = 22'016,
                                           .kv_heads = 32,
                                           .head_dim = 128,
                                           .max_positions = 32'768});
  config.gate = read_gate(json["hidden_act"]);
  add_rotary({json, 10'000}, config);
  read_attention_bias(json, false, config);
  for (LayerConfig& layer : config.layers) layer.qk_norm = true;
  assign_qwen_windows(json, config);
  return config;
}

}  // namespace shardfit::family
