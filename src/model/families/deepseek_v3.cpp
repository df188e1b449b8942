// DeepSeek-V3 and Kimi K2: MLA, and an MoE with grouped routing and shared experts.

#include <cmath>

#include "base/error.h"
#include "checkpoint/model_source.h"
#include "model/families/family.h"

namespace shardfit::family {
namespace {

/// An absent field is true, but a null is false.
bool boolean_default_true(const JsonField& field) {
  return field.boolean_or(!field.present());
}

void read_mla(const JsonField& json, ModelConfig& config) {
  const JsonField query_rank = json["q_lora_rank"];
  const MlaConfig& mla = config.mla.emplace(MlaConfig{
      .query_rank = query_rank.present() && !query_rank.given() ? 0 : read_width(query_rank, 1536),
      .kv_rank = read_head_dim(json["kv_lora_rank"], 512),
      .nope_dim = read_count(json["qk_nope_head_dim"], 128, cpu::kMaxHeadDim),
      .value_dim = read_count(json["v_head_dim"], 128, cpu::kMaxHeadDim),
      .interleaved = boolean_default_true(json["rope_interleave"])});
  const int64_t rope_dim =
      read_head_dim(json["qk_rope_head_dim"], 64, cpu::kMaxKeyDim - cpu::kMaxHeadDim);

  const RotarySettings rotary(json, 10'000);
  double gain = 1;
  if (const double weight = rotary.scaling["mscale_all_dim"].number_or(0);
      rotary.kind != "default" && weight != 0) {
    gain += 0.1 * weight * std::log(std::max(rotary.scaling["factor"].positive_number(), 1.0));
  }
  for (LayerConfig& layer : config.layers) {
    if (layer.kv_heads != layer.query_heads)
      json["num_key_value_heads"].reject("must equal 'num_attention_heads'");
    layer.kv_heads = 1;
    layer.head_dim = rope_dim;
    layer.attention_scale = static_cast<float>(gain * gain / std::sqrt(mla.nope_dim + rope_dim));
  }
  add_rotary(rotary, config);
  config.builtin_tp_plan.insert(
      config.builtin_tp_plan.end(),
      {{"layers.*.self_attn.q_b_proj", "colwise"}, {"layers.*.self_attn.kv_b_proj", "colwise"}});
}

ExpertGroups read_grouping(const JsonField& json, int64_t experts, int64_t top_k) {
  const ExpertGroups grouping{read_count(json["n_group"], 8, ExpertGroups::kMaxGroups),
                              read_count(json["topk_group"], 4, ExpertGroups::kMaxGroups)};
  if (experts % grouping.groups != 0 || experts < 2 * grouping.groups) {
    json["n_group"].reject(
        fmt::format("is {}, which does not divide the {} experts into groups of two or more",
                    grouping.groups, experts));
  }
  if (grouping.top_k_groups > grouping.groups ||
      grouping.top_k_groups * experts / grouping.groups < top_k) {
    json["topk_group"].reject(
        fmt::format("is {}, but must be at most 'n_group' and leave {} experts to choose",
                    grouping.top_k_groups, top_k));
  }
  return grouping;
}

// transformers ignores these keys, but the remote code of such checkpoints reads them.
void refuse_other_routing(const JsonField& json) {
  for (const auto& [key, standard] :
       {std::pair("scoring_func", "sigmoid"), std::pair("topk_method", "noaux_tc")}) {
    if (json[key].string_or(standard) != standard)
      json[key].reject(fmt::format("must be '{}'", standard));
  }
  if (json["moe_layer_freq"].number_or(1) != 1) json["moe_layer_freq"].reject("must be 1");
}

}  // namespace

ModelConfig deepseek_v3(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 129'280,
                                           .hidden = 7168,
                                           .ffn = 18'432,
                                           .layers = 61,
                                           .heads = 128,
                                           .head_dim = 64,
                                           .max_positions = 4096});
  require_silu(json["hidden_act"]);
  read_attention_bias(json, false, config);
  read_mla(json, config);

  const int64_t count = std::ssize(config.layers);
  const int64_t mtp_layers = count_mtp_layers(json);
  for (int64_t i = count; i < count + mtp_layers; ++i)
    config.skipped.insert(fmt::format("layers.{}", i));
  if (mtp_layers > 0) {
    config.mtp = {
        fmt::format("layers.{}", count), "enorm", "hnorm", "eh_proj", "", "shared_head.norm"};
  }

  const int64_t dense = json["first_k_dense_replace"].integer_or(3, 0, INT32_MAX);
  if (dense >= count) return config;
  refuse_other_routing(json);
  read_experts(json, 256, 8, config, 1,
               {.count = "n_routed_experts", .alias = "num_local_experts"});
  config.grouping = read_grouping(json, config.layers.back().experts, config.routing.top_k);
  config.router_weights = {boolean_default_true(json["norm_topk_prob"]),
                           read_positive(json["routed_scaling_factor"], 2.5F)};
  const int64_t ffn = read_width(json["moe_intermediate_size"], 2048);
  const int64_t shared = read_count(json["n_shared_experts"], 1, 64);
  for (int64_t i = 0; i < count; ++i) {
    LayerConfig& layer = config.layers[i];
    if (i < dense) {
      layer.experts = 0;
      continue;
    }
    layer.ffn = ffn;
    layer.dense_ffn = shared * ffn;
  }
  config.names.shared_mlp = "shared_experts";
  add_mlp_tp_rules("mlp.shared_experts", config);
  return config;
}

}  // namespace shardfit::family
