// Phi-3: fused QKV and gate/up projections, partial RoPE and longrope.

#include "model/families/family.h"

namespace shardfit::family {

ModelConfig phi3(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 32'064,
                                           .hidden = 3072,
                                           .ffn = 8192,
                                           .max_positions = 4096,
                                           .epsilon = 1e-5,
                                           .pad_token_id = 32'000});
  config.gate = read_gate(json["hidden_act"]);
  RotarySettings rotary(json, 10'000);
  rotary.may_be_partial = true;
  // "su" and "yarn" are Phi-3's older names for longrope.
  if (rotary.kind == "su" || rotary.kind == "yarn") rotary.kind = "longrope";
  if (rotary.original_length == 0) rotary.original_length = 4096;
  add_rotary(rotary, config);
  config.recomputes_cache = rotary.kind == "longrope";
  assign_uniform_window(json, read_window(json, 0), config);
  config.names.fused_qkv = "qkv_proj";
  config.names.fused_gate_up = "gate_up_proj";
  return config;
}

}  // namespace shardfit::family
