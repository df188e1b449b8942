#include "model/family.h"

namespace shardfit::family {

Spec llama(const JsonField& config) {
  Spec spec = read_decoder(config, {.max_positions = 2048});
  for (LayerSpec& layer : spec.layers) {
    layer.qkv_bias = layer.output_bias = config["attention_bias"].boolean_or(false);
    layer.mlp_bias = config["mlp_bias"].boolean_or(false);
  }
  return spec;
}

}  // namespace shardfit::family
