// Qwen3-MoE, and the choice of MoE layers that Qwen3-Next shares with it.

#include <set>

#include "model/family.h"

namespace shardfit::family {

void assign_qwen_experts(const JsonField& config, int64_t default_ffn, Spec& spec) {
  std::set<int64_t> dense;
  if (const JsonField listed = config["mlp_only_layers"]; listed.given()) {
    for (const JsonField& index : listed.items()) dense.insert(index.integer(INT32_MIN, INT32_MAX));
  }
  const int64_t step = config["decoder_sparse_step"].integer_or(1, 1, INT32_MAX);
  const int64_t expert_ffn = read_width(config["moe_intermediate_size"], default_ffn);
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    LayerSpec& layer = spec.layers[i];
    if (dense.contains(i) || (i + 1) % step != 0) layer.experts = 0;
    if (layer.experts > 0) layer.ffn = expert_ffn;
  }
}

Spec qwen3_moe(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 151'936,
                                    .hidden = 2048,
                                    .ffn = 6144,
                                    .layers = 24,
                                    .kv_heads = 4,
                                    .max_positions = 32'768});
  require_silu(config["hidden_act"]);
  add_rotary({config, 10'000}, spec);
  read_attention_bias(config, false, spec);
  assign_one_window(config, read_qwen_window(config), spec);
  read_experts(config, 128, 8, spec, /*fewest=*/0);
  spec.routing.renormalized = config["norm_topk_prob"].boolean_or(false);

  assign_qwen_experts(config, 768, spec);
  for (LayerSpec& layer : spec.layers) layer.qk_norm = true;
  return spec;
}

}  // namespace shardfit::family
