// Qwen2, and the sliding-window settings that Qwen3 shares with it.

#include "model/family.h"

namespace shardfit::family {

int64_t read_qwen_window(const JsonField& config) {
  return config["use_sliding_window"].boolean_or(false) ? read_window(config) : 0;
}

void assign_qwen_windows(const JsonField& config, Spec& spec) {
  assign_windows(config, read_qwen_window(config),
                 {.first = config["max_window_layers"].integer_or(28, 0, INT32_MAX)}, spec);
}

Spec qwen2(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 151'936,
                                    .hidden = 4096,
                                    .ffn = 22'016,
                                    .kv_heads = 32,
                                    .max_positions = 32'768});
  spec.gate = read_gate(config["hidden_act"]);
  add_rotary({config, 10'000}, spec);
  for (LayerSpec& layer : spec.layers) layer.qkv_bias = true;
  assign_qwen_windows(config, spec);
  return spec;
}

}  // namespace shardfit::family
