// gpt-oss: attention sinks, alternating sliding windows and an MoE with clamped SwiGLU.

#include "model/families/family.h"

namespace shardfit::family {
namespace {

RotarySettings read_rotary(const JsonField& json) {
  constexpr double kTheta = 150'000;
  RotarySettings given(json, kTheta);
  if (given.scaling.given()) return given;
  static const Json kYarn = Json::Object{{"rope_type", "yarn"},
                                         {"factor", 32},
                                         {"truncate", false},
                                         {"original_max_position_embeddings", 4096}};
  return {json, JsonField(kYarn, json.where()), json["rope_theta"], kTheta};
}

}  // namespace

ModelConfig gpt_oss(const JsonField& json) {
  ModelConfig config = read_decoder(json, {.vocabulary = 201'088,
                                           .hidden = 2880,
                                           .ffn = 2880,
                                           .layers = 36,
                                           .heads = 64,
                                           .kv_heads = 8,
                                           .head_dim = 64,
                                           .max_positions = 131'072,
                                           .epsilon = 1e-5});
  require_silu(json["hidden_act"]);
  add_rotary(read_rotary(json), config);
  read_attention_bias(json, true, config);
  assign_windows(json, read_window(json, 128), {.period = 2}, config);
  read_experts(json, 128, 4, config);
  for (LayerConfig& layer : config.layers) layer.sinks = layer.mlp_bias = true;
  config.gating = {.limit = read_positive(json["swiglu_limit"], 7),
                   .slope = read_positive(json["swiglu_alpha"], 1.702F),
                   .shift = 1};
  config.names.router = "router";
  config.interleaved_experts = true;
  config.builtin_tp_plan.clear();
  return config;
}

}  // namespace shardfit::family
