// Qwen3-Next and the dense and MoE Qwen3.5, which mix gated delta-net layers with gated attention.

#include "base/error.h"
#include "base/strings.h"
#include "model/family.h"

namespace shardfit::family {
namespace {

constexpr ExpertKeys kExpertKeys{.count = "num_experts"};

DeltaNetSpec read_delta_net(const JsonField& config) {
  constexpr int64_t kLargest = 4096;
  const JsonField key_heads = config["linear_num_key_heads"];
  const DeltaNetShape heads{
      read_count(key_heads, 16, kLargest),
      read_count(config["linear_num_value_heads"], 32, kLargest),
      read_count(config["linear_key_head_dim"], 128, DeltaNetShape::kMaxKeyDim),
      read_count(config["linear_value_head_dim"], 128, kLargest)};
  if (heads.value_heads % heads.key_heads != 0) {
    key_heads.reject(fmt::format("is {}, which does not divide the {} value heads", heads.key_heads,
                                 heads.value_heads));
  }
  return {heads, config["linear_conv_kernel_dim"].integer_or(4, 2, DeltaNetShape::kMaxConvTaps)};
}

void assign_delta_nets(const JsonField& config, Spec& spec) {
  const std::vector<JsonField> types = read_layer_types(config, spec);
  const int64_t interval = config["full_attention_interval"].integer_or(4, 1, INT32_MAX);
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.is_delta_net =
        types.empty() ? (i + 1) % interval != 0 : types[i].string() != "full_attention";
    if (layer.is_delta_net && !types.empty() && types[i].string() != "linear_attention") {
      types[i].reject(fmt::format("is {}, which is not supported", quote(types[i].string())));
    }
    layer.qk_norm = true;
    layer.output_bias &= !layer.is_delta_net;
  }
}

Spec read_hybrid(const JsonField& config, Defaults defaults) {
  defaults.heads = 16;
  defaults.head_dim = 256;
  defaults.max_positions = 32'768;
  Spec spec = read_decoder(config, defaults);
  if (read_gate(config["hidden_act"]) != Epilogue::silu_gate) {
    config["hidden_act"].reject("must be 'silu' beside delta-net layers");
  }
  // For text, all sections of the multimodal RoPE have the same position.
  RotarySettings rotary(config, 10'000);
  rotary.may_be_partial = true;
  rotary.usual_fraction = 0.25;
  add_rotary(rotary, spec);
  read_attention_bias(config, false, spec);
  assign_delta_nets(config, spec);
  spec.delta_net = read_delta_net(config);
  spec.gates_attention = true;
  spec.norm.unit_offset = true;
  spec.skipped = {"mtp"};

  // transformers all-gathers these outputs on every rank. Here the heads stay sharded.
  for (const char* name : {"qkv", "z", "b", "a", "qkvz", "ba"}) {
    spec.builtin_tp_plan.emplace_back(fmt::format("layers.*.linear_attn.in_proj_{}", name),
                                      "colwise");
  }
  spec.builtin_tp_plan.emplace_back("layers.*.linear_attn.out_proj", "rowwise");
  return spec;
}

void add_shared_experts(const JsonField& config, Spec& spec) {
  const int64_t ffn = read_width(config["shared_expert_intermediate_size"], 512);
  for (LayerSpec& layer : spec.layers) layer.dense_ffn = ffn;
  spec.shared_mlp = SharedMlp::gated;
  spec.names.shared_mlp = "shared_expert";
  add_mlp_rules("mlp.shared_expert", spec);
}

}  // namespace

Spec qwen3_5_text(const JsonField& config) {
  return read_hybrid(config, {.vocabulary = 248'320, .hidden = 4096, .ffn = 12'288, .kv_heads = 4});
}

Spec qwen3_5_moe_text(const JsonField& config) {
  Spec spec =
      read_hybrid(config, {.vocabulary = 248'320, .hidden = 2048, .layers = 40, .kv_heads = 2});
  read_experts(config, 256, 8, spec, 1, kExpertKeys);
  const int64_t ffn = read_width(config["moe_intermediate_size"], 512);
  for (LayerSpec& layer : spec.layers) layer.ffn = ffn;
  add_shared_experts(config, spec);
  return spec;
}

Spec qwen3_next(const JsonField& config) {
  Spec spec = read_hybrid(
      config, {.vocabulary = 151'936, .hidden = 2048, .ffn = 5632, .layers = 48, .kv_heads = 2});
  spec.delta_net.grouped = true;
  read_experts(config, 512, 10, spec, /*fewest=*/0, kExpertKeys);
  spec.routing.renormalized = config["norm_topk_prob"].boolean_or(true);
  assign_qwen_experts(config, 512, spec);
  add_shared_experts(config, spec);
  return spec;
}

}  // namespace shardfit::family
