// Mixtral: Mistral's layout with an MoE in every layer.

#include "model/family.h"

namespace shardfit::family {

Spec mixtral(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 32'000,
                                    .hidden = 4096,
                                    .ffn = 14'336,
                                    .kv_heads = 8,
                                    .max_positions = 131'072,
                                    .epsilon = 1e-5});
  require_silu(config["hidden_act"]);
  add_rotary({config, 1'000'000}, spec);
  assign_one_window(config, read_window(config, 0), spec);
  read_experts(config, 8, 2, spec);
  spec.names.stored_mlp = "block_sparse_moe";
  return spec;
}

}  // namespace shardfit::family
