// The text model of Gemma 3.

#include "model/family.h"

namespace shardfit::family {

namespace {

/// Adds the RoPE of the full-attention layers, then the RoPE of the sliding-window layers.
void add_rotaries(const JsonField& config, Spec& spec) {
  const JsonField nested = config["rope_parameters"];
  if (nested.given()) {
    for (const auto& [key, member] : nested.members()) {
      if (key == "full_attention" || key == "sliding_attention") continue;
      member.reject("must lie within 'full_attention' or 'sliding_attention'");
    }
  }
  // transformers merges `rope_scaling` into `rope_parameters`, where it ignores 'type'.
  const JsonField older = config["rope_scaling"];
  if (older.given() && nested.given()) older.reject("must be moved into 'rope_parameters'");
  if (older["type"].given() && !older["rope_type"].given())
    older["type"].reject("must be called 'rope_type'");
  const auto add = [&](const JsonField& given, const char* older_theta, double default_theta) {
    RotarySettings settings(config, given, config[older_theta], default_theta);
    // The top-level length does not apply to nested settings.
    settings.original_length = 0;
    add_rotary(settings, spec);
  };
  add(older.given() ? older : nested["full_attention"], "rope_theta", 1'000'000);
  add(nested["sliding_attention"], "rope_local_base_freq", 10'000);
}

}  // namespace

// transformers does not apply this family's `attn_logit_softcapping`.
Spec gemma3_text(const JsonField& config) {
  Spec spec = read_gemma(config, 262'208, 131'072, 0);
  add_rotaries(config, spec);
  const int64_t window = read_window(config);
  if (window == 0) config["sliding_window"].reject("must be a number");
  assign_windows(config, window,
                 {.period = config["sliding_window_pattern"].integer_or(6, 1, INT32_MAX)}, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.qk_norm = true;
    layer.rotary = layer.window > 0 ? 1 : 0;
  }
  return spec;
}

}  // namespace shardfit::family
