// Qwen3-Next and the dense and MoE Qwen3.5, which mix gated delta-net layers with gated attention.

#include "base/error.h"
#include "model/families/family.h"

namespace shardfit::family {
namespace {

constexpr ExpertKeys kExpertKeys{.count = "num_experts"};

DeltaNetConfig read_delta_net(const JsonField& json) {
  constexpr int64_t kMaxSize = 4096;
  const JsonField key_heads = json["linear_num_key_heads"];
  const DeltaNetShape heads{read_count(key_heads, 16, kMaxSize),
                            read_count(json["linear_num_value_heads"], 32, kMaxSize),
                            read_count(json["linear_key_head_dim"], 128, DeltaNetShape::kMaxKeyDim),
                            read_count(json["linear_value_head_dim"], 128, kMaxSize)};
  if (heads.value_heads % heads.key_heads != 0) {
    key_heads.reject(fmt::format("is {}, which does not divide the {} value heads", heads.key_heads,
                                 heads.value_heads));
  }
  return {heads, json["linear_conv_kernel_dim"].integer_or(4, 2, DeltaNetShape::kMaxConvTaps)};
}

void assign_delta_nets(const JsonField& json, ModelConfig& config) {
  const std::vector<JsonField> types = read_layer_types(json, config);
  const int64_t interval = json["full_attention_interval"].integer_or(4, 1, INT32_MAX);
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    LayerConfig& layer = config.layers[i];
    layer.qk_norm = true;
    if (types.empty() ? (i + 1) % interval == 0 : types[i].string() == "full_attention") continue;
    if (!types.empty() && types[i].string() != "linear_attention") {
      types[i].reject(fmt::format("is {}, which is not supported", quote(types[i].string())));
    }
    layer.sublayers = {Sublayer::delta_net, Sublayer::feed_forward};
    layer.output_bias = false;
  }
}

ModelConfig read_hybrid(const JsonField& json, Defaults defaults) {
  defaults.heads = 16;
  defaults.head_dim = 256;
  defaults.max_positions = 32'768;
  ModelConfig config = read_decoder(json, defaults);
  if (read_gate(json["hidden_act"]) != Epilogue::silu_gate) {
    json["hidden_act"].reject("must be 'silu' beside delta-net layers");
  }
  // For text, all sections of the multimodal RoPE have the same position.
  RotarySettings rotary(json, 10'000);
  rotary.may_be_partial = true;
  rotary.default_fraction = 0.25;
  add_rotary(rotary, config);
  read_attention_bias(json, false, config);
  assign_delta_nets(json, config);
  config.delta_net = read_delta_net(json);
  config.gated_attention = true;
  config.norm.unit_offset = true;
  config.skipped = {"mtp"};
  config.mtp = {"mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm"};

  // transformers all-gathers these outputs on every rank. Here the heads stay sharded.
  for (const char* name : {"qkv", "z", "b", "a", "qkvz", "ba"}) {
    config.builtin_tp_plan.emplace_back(fmt::format("layers.*.linear_attn.in_proj_{}", name),
                                        "colwise");
  }
  config.builtin_tp_plan.emplace_back("layers.*.linear_attn.out_proj", "rowwise");
  return config;
}

void add_shared_experts(const JsonField& json, ModelConfig& config) {
  const int64_t ffn = read_width(json["shared_expert_intermediate_size"], 512);
  for (LayerConfig& layer : config.layers) layer.dense_ffn = ffn;
  config.shared_mlp = SharedMlp::gated;
  config.names.shared_mlp = "shared_expert";
  add_mlp_tp_rules("mlp.shared_expert", config);
}

}  // namespace

ModelConfig qwen3_5_text(const JsonField& json) {
  return read_hybrid(json, {.vocabulary = 248'320, .hidden = 4096, .ffn = 12'288, .kv_heads = 4});
}

ModelConfig qwen3_5_moe_text(const JsonField& json) {
  ModelConfig config =
      read_hybrid(json, {.vocabulary = 248'320, .hidden = 2048, .layers = 40, .kv_heads = 2});
  read_experts(json, 256, 8, config, 1, kExpertKeys);
  const int64_t ffn = read_width(json["moe_intermediate_size"], 512);
  for (LayerConfig& layer : config.layers) layer.ffn = ffn;
  add_shared_experts(json, config);
  return config;
}

ModelConfig qwen3_next(const JsonField& json) {
  ModelConfig config = read_hybrid(
      json, {.vocabulary = 151'936, .hidden = 2048, .ffn = 5632, .layers = 48, .kv_heads = 2});
  config.delta_net.grouped = true;
  read_experts(json, 512, 10, config, /*min_experts=*/0, kExpertKeys);
  config.routing.renormalized = json["norm_topk_prob"].boolean_or(true);
  assign_qwen_experts(json, 512, config);
  add_shared_experts(json, config);
  return config;
}

}  // namespace shardfit::family
