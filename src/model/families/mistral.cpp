// Mistral: Llama's layout with sliding-window attention.

#include "model/family.h"

namespace shardfit::family {

Spec mistral(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 32'000,
                                    .hidden = 4096,
                                    .ffn = 14'336,
                                    .kv_heads = 8,
                                    .max_positions = 131'072});
  spec.gate = read_gate(config["hidden_act"]);
  add_rotary({config, 10'000}, spec);
  assign_windows(config, read_window(config), {}, spec);
  return spec;
}

}  // namespace shardfit::family
