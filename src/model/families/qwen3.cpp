#include "model/family.h"

namespace shardfit::family {

Spec qwen3(const JsonField& config) {
  Spec spec = read_decoder(config, {.max_positions = 32'768, .kv_heads = 32, .head_dim = 128});
  for (LayerSpec& layer : spec.layers) {
    layer.qkv_bias = layer.output_bias = config["attention_bias"].boolean_or(false);
    layer.qk_norm = true;
  }
  assign_qwen_windows(config, spec);
  return spec;
}

}  // namespace shardfit::family
