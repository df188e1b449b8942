// Mistral: Llama's layout with sliding-window attention.

#include "model/families/family.h"

namespace shardfit::family {

ModelConfig mistral(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 32'000,
                                           .hidden = 4096,
                                           .ffn = 14'336,
                                           .kv_heads = 8,
                                           .max_positions = 131'072});
  config.gate = read_gate(json["hidden_act"]);
  add_rotary({json, 10'000}, config);
  assign_windows(json, read_window(json), {}, config);
  return config;
}

}  // namespace shardfit::family
