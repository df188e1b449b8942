// Phi-3: fused QKV and gate/up projections, partial RoPE and longrope.

#include "model/family.h"

namespace shardfit::family {

Spec phi3(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 32'064,
                                    .hidden = 3072,
                                    .ffn = 8192,
                                    .max_positions = 4096,
                                    .epsilon = 1e-5,
                                    .padding = 32'000});
  spec.gate = read_gate(config["hidden_act"]);
  RotarySettings rotary(config, 10'000);
  rotary.may_be_partial = true;
  // "su" and "yarn" are Phi-3's older names for longrope.
  if (rotary.kind == "su" || rotary.kind == "yarn") rotary.kind = "longrope";
  if (rotary.original_length == 0) rotary.original_length = 4096;
  add_rotary(rotary, spec);
  spec.recomputes_cache = rotary.kind == "longrope";
  assign_one_window(config, read_window(config, 0), spec);
  spec.names.fused_qkv = "qkv_proj";
  spec.names.fused_gate_up = "gate_up_proj";
  return spec;
}

}  // namespace shardfit::family
