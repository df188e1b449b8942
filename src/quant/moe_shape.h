// The shape of one MoE layer, which determines how much workspace the layer needs.

#pragma once

#include <cstdint>

#include "quant/matrix.h"

namespace shardfit {

struct MoeShape {
  int64_t experts = 0;
  int64_t top_k = 0;  ///< Number of experts that each token is routed to.
  Matrix gate;
  Matrix up;  ///< Has no rows if the up rows are interleaved with the gate rows.
  Matrix down;
  /// True if the checkpoint quantizes the input of at least one of the three projections.
  bool has_fake_quant = false;
  bool quantize_activations = false;
};

}  // namespace shardfit
