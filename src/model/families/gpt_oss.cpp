// gpt-oss: attention sinks, alternating sliding windows and an MoE with clamped SwiGLU.

#include "model/family.h"

namespace shardfit::family {

namespace {

RotarySettings read_rotary(const JsonField& config) {
  constexpr double kTheta = 150'000;
  RotarySettings given(config, kTheta);
  if (given.scaling.given()) return given;
  static const Json kYarn = Json::Object{{"rope_type", "yarn"},
                                         {"factor", 32},
                                         {"truncate", false},
                                         {"original_max_position_embeddings", 4096}};
  return {config, JsonField(kYarn, config.where()), config["rope_theta"], kTheta};
}

}  // namespace

Spec gpt_oss(const JsonField& config) {
  Spec spec = read_decoder(config, {.vocabulary = 201'088,
                                    .hidden = 2880,
                                    .ffn = 2880,
                                    .layers = 36,
                                    .heads = 64,
                                    .kv_heads = 8,
                                    .head_dim = 64,
                                    .max_positions = 131'072,
                                    .epsilon = 1e-5});
  require_silu(config["hidden_act"]);
  add_rotary(read_rotary(config), spec);
  read_attention_bias(config, true, spec);
  assign_windows(config, read_window(config, 128), {.period = 2}, spec);
  read_experts(config, 128, 4, spec);
  for (LayerSpec& layer : spec.layers) layer.sinks = layer.mlp_bias = true;
  spec.gating = {.limit = read_positive(config["swiglu_limit"], 7),
                 .slope = read_positive(config["swiglu_alpha"], 1.702F),
                 .shift = 1};
  spec.names.router = "router";
  spec.interleaved_experts = true;
  spec.builtin_tp_plan.clear();
  return spec;
}

}  // namespace shardfit::family
