// The text model of Gemma 3.

#include "model/families/family.h"

namespace shardfit::family {
namespace {

/// Adds the RoPE of the full-attention layers, then the RoPE of the sliding-window layers.
void add_rotaries(const JsonField& json, ModelConfig& config) {
  const JsonField nested = json["rope_parameters"];
  if (nested.given()) {
    for (const auto& [key, member] : nested.members()) {
      if (key == "full_attention" || key == "sliding_attention") continue;
      member.reject("must lie within 'full_attention' or 'sliding_attention'");
    }
  }
  // transformers merges `rope_scaling` into `rope_parameters`, where it ignores 'type'.
  const JsonField older = json["rope_scaling"];
  if (older.given() && nested.given()) older.reject("must be moved into 'rope_parameters'");
  if (older["type"].given() && !older["rope_type"].given())
    older["type"].reject("must be called 'rope_type'");
  const auto add = [&](const JsonField& given, const char* older_theta, double default_theta) {
    RotarySettings settings(json, given, json[older_theta], default_theta);
    // The top-level length does not apply to nested settings.
    settings.original_length = 0;
    add_rotary(settings, config);
  };
  add(older.given() ? older : nested["full_attention"], "rope_theta", 1'000'000);
  add(nested["sliding_attention"], "rope_local_base_freq", 10'000);
}

}  // namespace

// transformers does not apply this family's `attn_logit_softcapping`.
ModelConfig gemma3_text(const JsonField& json) {
  ModelConfig config = read_gemma(json, 262'208, 131'072, 0);
  add_rotaries(json, config);
  const int64_t window = read_window(json);
  if (window == 0) json["sliding_window"].reject("must be a number");
  assign_windows(json, window,
                 {.period = json["sliding_window_pattern"].integer_or(6, 1, INT32_MAX)}, config);
  for (LayerConfig& layer : config.layers) {
    layer.qk_norm = true;
    layer.rotary = layer.window > 0 ? 1 : 0;
  }
  return config;
}

}  // namespace shardfit::family
