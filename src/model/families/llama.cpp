// Llama, whose layout is the default for all other families.

#include "model/families/family.h"

namespace shardfit::family {

ModelConfig llama(const JsonField& json) {
  ModelConfig config = read_decoder(
      json, {.vocabulary = 32'000, .hidden = 4096, .ffn = 11'008, .max_positions = 2048});
  config.gate = read_gate(json["hidden_act"]);
  add_rotary({json, 10'000}, config);
  read_attention_bias(json, false, config);
  for (LayerConfig& layer : config.layers) layer.mlp_bias = json["mlp_bias"].boolean_or(false);
  return config;
}

}  // namespace shardfit::family
