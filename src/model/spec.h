#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/quantization_config.h"
#include "model/rotary.h"

namespace shardfit {

struct LayerSpec {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t ffn = 0;
  int64_t window = 0;  ///< How many tokens attention sees, itself included; 0 for all.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;  ///< An RMS norm over each head of the queries and the keys.
};

/// A decoder as plain values. A family's only job is to fill it from `config.json`.
struct Spec {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t head_dim = 0;
  float norm_epsilon = 0;
  bool tied = false;
  std::vector<Rotary> rotaries;
  int64_t context_limit = 0;       ///< The longest sequence that it is meant for.
  bool learned_positions = false;  ///< It has a table of them, so that limit is firm.
  std::vector<LayerSpec> layers;
  QuantizationConfig quantization;

  /// Whether the cache of a sequence this long differs from that of its prefix alone.
  bool depends_on_length(int64_t length) const {
    return std::ranges::any_of(
        rotaries, [&](const Rotary& rotary) { return rotary.depends_on_length(length); });
  }
};

/// Refuses, by name, a family or a setting that cannot be run.
Spec read_spec(const JsonField& config);

}  // namespace shardfit
