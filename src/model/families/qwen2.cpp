// Qwen2, and the sliding-window settings that Qwen3 shares with it.

#include "model/families/family.h"

namespace shardfit::family {

int64_t read_qwen_window(const JsonField& json) {
  return json["use_sliding_window"].boolean_or(false) ? read_window(json) : 0;
}

void assign_qwen_windows(const JsonField& json, ModelConfig& config) {
  assign_windows(json, read_qwen_window(json),
                 {.first = json["max_window_layers"].integer_or(28, 0, INT32_MAX)}, config);
}

ModelConfig qwen2(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 151'936,
                                           .hidden = 4096,
                                           .ffn = 22'016,
                                           .kv_heads = 32,
                                           .max_positions = 32'768});
  config.gate = read_gate(json["hidden_act"]);
  add_rotary({json, 10'000}, config);
  for (LayerConfig& layer : config.layers) layer.qkv_bias = true;
  assign_qwen_windows(json, config);
  return config;
}

}  // namespace shardfit::family
