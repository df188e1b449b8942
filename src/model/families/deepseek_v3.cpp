// DeepSeek-V3 and Kimi K2: MLA, and an MoE with grouped routing and shared experts.

#include <cmath>

#include "base/error.h"
#include "checkpoint/model_source.h"
#include "model/family.h"

namespace shardfit::family {
namespace {

/// An absent field is true, but a null is false.
bool is_true_unless_given(const JsonField& field) {
  return field.boolean_or(!field.present());
}

void read_latent_attention(const JsonField& config, Spec& spec) {
  const JsonField query_rank = config["q_lora_rank"];
  const LatentSpec& latent = spec.latent.emplace(LatentSpec{
      .query_rank = query_rank.present() && !query_rank.given() ? 0 : read_width(query_rank, 1536),
      .rank = read_head_dim(config["kv_lora_rank"], 512),
      .unrotated = read_count(config["qk_nope_head_dim"], 128, cpu::kMaxHeadDim),
      .value_dim = read_count(config["v_head_dim"], 128, cpu::kMaxHeadDim),
      .interleaved = is_true_unless_given(config["rope_interleave"])});
  const int64_t rotated =
      read_head_dim(config["qk_rope_head_dim"], 64, cpu::kMaxKeyDim - cpu::kMaxHeadDim);

  const RotarySettings rotary(config, 10'000);
  double gain = 1;
  if (const double weight = rotary.scaling["mscale_all_dim"].number_or(0);
      rotary.kind != "default" && weight != 0) {
    gain += 0.1 * weight * std::log(std::max(rotary.scaling["factor"].positive_number(), 1.0));
  }
  for (LayerSpec& layer : spec.layers) {
    if (layer.kv_heads != layer.query_heads)
      config["num_key_value_heads"].reject("must equal 'num_attention_heads'");
    layer.kv_heads = 1;
    layer.head_dim = rotated;
    layer.attention_scale = static_cast<float>(gain * gain / std::sqrt(latent.unrotated + rotated));
  }
  add_rotary(rotary, spec);
  spec.builtin_tp_plan.insert(
      spec.builtin_tp_plan.end(),
      {{"layers.*.self_attn.q_b_proj", "colwise"}, {"layers.*.self_attn.kv_b_proj", "colwise"}});
}

ExpertGroups read_grouping(const JsonField& config, int64_t experts, int64_t chosen) {
  const ExpertGroups grouping{read_count(config["n_group"], 8, ExpertGroups::kMaxGroups),
                              read_count(config["topk_group"], 4, ExpertGroups::kMaxGroups)};
  if (experts % grouping.groups != 0 || experts < 2 * grouping.groups) {
    config["n_group"].reject(
        fmt::format("is {}, which does not divide the {} experts into groups of two or more",
                    grouping.groups, experts));
  }
  if (grouping.top_k_groups > grouping.groups ||
      grouping.top_k_groups * experts / grouping.groups < chosen) {
    config["topk_group"].reject(
        fmt::format("is {}, but must be at most 'n_group' and leave {} experts to choose",
                    grouping.top_k_groups, chosen));
  }
  return grouping;
}

// transformers ignores these keys, but the remote code of such checkpoints reads them.
void refuse_other_routing(const JsonField& config) {
  for (const auto& [key, usual] :
       {std::pair("scoring_func", "sigmoid"), std::pair("topk_method", "noaux_tc")}) {
    if (config[key].string_or(usual) != usual)
      config[key].reject(fmt::format("must be '{}'", usual));
  }
  if (config["moe_layer_freq"].number_or(1) != 1) config["moe_layer_freq"].reject("must be 1");
}

}  // namespace

Spec deepseek_v3(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 129'280,
                                    .hidden = 7168,
                                    .ffn = 18'432,
                                    .layers = 61,
                                    .heads = 128,
                                    .head_dim = 64,
                                    .max_positions = 4096});
  require_silu(config["hidden_act"]);
  read_attention_bias(config, false, spec);
  read_latent_attention(config, spec);

  const int64_t count = std::ssize(spec.layers);
  const int64_t predictors = count_mtp_layers(config);
  for (int64_t i = count; i < count + predictors; ++i)
    spec.skipped.insert(fmt::format("layers.{}", i));

  const int64_t dense = config["first_k_dense_replace"].integer_or(3, 0, INT32_MAX);
  if (dense >= count) return spec;
  refuse_other_routing(config);
  read_experts(config, 256, 8, spec, 1,
               {.count = "n_routed_experts", .alias = "num_local_experts"});
  spec.grouping = read_grouping(config, spec.layers.back().experts, spec.routing.top_k);
  spec.reweighing = {is_true_unless_given(config["norm_topk_prob"]),
                     read_positive(config["routed_scaling_factor"], 2.5F)};
  const int64_t ffn = read_width(config["moe_intermediate_size"], 2048);
  const int64_t shared = read_count(config["n_shared_experts"], 1, 64);
  for (int64_t i = 0; i < count; ++i) {
    LayerSpec& layer = spec.layers[i];
    if (i < dense) {
      layer.experts = 0;
      continue;
    }
    layer.ffn = ffn;
    layer.dense_ffn = shared * ffn;
  }
  spec.names.shared_mlp = "shared_experts";
  add_mlp_rules("mlp.shared_experts", spec);
  return spec;
}

}  // namespace shardfit::family
