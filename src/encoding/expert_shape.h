// The shape of one MoE layer, which determines how much workspace the layer needs.

#pragma once

#include <cstdint>

#include "encoding/matrix.h"

namespace shardfit {

struct ExpertShape {
  int64_t experts = 0;
  int64_t chosen = 0;  ///< Number of experts that each token is routed to.
  Matrix gate;
  Matrix up;  ///< Has no rows if the up rows are interleaved with the gate rows.
  Matrix down;
  /// The checkpoint's config quantizes the input of at least one of the three projections.
  bool rounds = false;
  bool may_round = false;
};

}  // namespace shardfit
