#include "model/family.h"

namespace shardfit::family {

void assign_qwen_windows(const JsonField& config, Spec& spec) {
  const int64_t window = config["use_sliding_window"].boolean_or(false) ? read_window(config) : 0;
  assign_windows(config, window, config["max_window_layers"].integer_or(28, 0, INT32_MAX), spec);
}

Spec qwen2(const JsonField& config) {
  Spec spec = read_decoder(config, {.max_positions = 32'768, .kv_heads = 32});
  for (LayerSpec& layer : spec.layers) layer.qkv_bias = true;
  assign_qwen_windows(config, spec);
  return spec;
}

}  // namespace shardfit::family
