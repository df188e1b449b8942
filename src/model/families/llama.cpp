// Llama, whose layout is the default for all other families.

#include "model/family.h"

namespace shardfit::family {

Spec llama(const JsonField& config) {
  Spec spec = read_decoder(
      config, {.vocabulary = 32'000, .hidden = 4096, .ffn = 11'008, .max_positions = 2048});
  spec.gate = read_gate(config["hidden_act"]);
  add_rotary({config, 10'000}, spec);
  read_attention_bias(config, false, spec);
  for (LayerSpec& layer : spec.layers) layer.mlp_bias = config["mlp_bias"].boolean_or(false);
  return spec;
}

}  // namespace shardfit::family
