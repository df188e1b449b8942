// Mixtral: Mistral's layout with an MoE in every layer.

#include "model/families/family.h"

namespace shardfit::family {

ModelConfig mixtral(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 32'000,
                                           .hidden = 4096,
                                           .ffn = 14'336,
                                           .kv_heads = 8,
                                           .max_positions = 131'072,
                                           .epsilon = 1e-5});
  require_silu(json["hidden_act"]);
  add_rotary({json, 1'000'000}, config);
  assign_uniform_window(json, read_window(json, 0), config);
  read_experts(json, 8, 2, config);
  config.names.stored_mlp = "block_sparse_moe";
  return config;
}

}  // namespace shardfit::family
