// Qwen3-MoE, and the choice of MoE layers that Qwen3-Next shares with it.

#include <set>

#include "model/families/family.h"

namespace shardfit::family {

void assign_qwen_experts(const JsonField& json, int64_t default_ffn, ModelConfig& config) {
  std::set<int64_t> dense;
  if (const JsonField listed = json["mlp_only_layers"]; listed.given()) {
    for (const JsonField& index : listed.items()) dense.insert(index.integer(INT32_MIN, INT32_MAX));
  }
  const int64_t sparse_step = json["decoder_sparse_step"].integer_or(1, 1, INT32_MAX);
  const int64_t expert_ffn = read_width(json["moe_intermediate_size"], default_ffn);
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    LayerConfig& layer = config.layers[i];
    if (dense.contains(i) || (i + 1) % sparse_step != 0) layer.experts = 0;
    if (layer.experts > 0) layer.ffn = expert_ffn;
  }
}

ModelConfig qwen3_moe(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 151'936,
                                           .hidden = 2048,
                                           .ffn = 6144,
                                           .layers = 24,
                                           .kv_heads = 4,
                                           .max_positions = 32'768});
  require_silu(json["hidden_act"]);
  add_rotary({json, 10'000}, config);
  read_attention_bias(json, false, config);
  assign_uniform_window(json, read_qwen_window(json), config);
  read_experts(json, 128, 8, config, /*min_experts=*/0);
  config.routing.renormalized = json["norm_topk_prob"].boolean_or(false);

  assign_qwen_experts(json, 768, config);
  for (LayerConfig& layer : config.layers) layer.qk_norm = true;
  return config;
}

}  // namespace shardfit::family
