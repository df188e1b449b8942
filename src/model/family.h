#pragma once

#include "model/spec.h"

namespace shardfit::family {

Spec llama(const JsonField& config);
Spec mistral(const JsonField& config);
Spec qwen2(const JsonField& config);
Spec qwen3(const JsonField& config);

/// What a family's class in transformers assumes for keys that are absent. 0 derives the value.
struct Defaults {
  int64_t max_positions = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
};

/// The keys that all Llama-like families share.
Spec read_decoder(const JsonField& config, const Defaults& defaults);

/// `sliding_window`: 4096 if absent, 0 if null.
int64_t read_window(const JsonField& config);

/// Gives `window` to the layers that `layer_types` marks, or else to those from `first_layer` on.
void assign_windows(const JsonField& config, int64_t window, int64_t first_layer, Spec& spec);

/// Qwen's `sliding_window` counts only with `use_sliding_window`, from `max_window_layers` on.
void assign_qwen_windows(const JsonField& config, Spec& spec);

}  // namespace shardfit::family
