#pragma once

#include <cstdint>

#include "encoding/matrix.h"

namespace shardfit {

/// What the scratch for one layer's experts depends on.
struct ExpertShape {
  int64_t experts = 0;
  int64_t chosen = 0;  ///< By each token.
  Matrix gate;
  Matrix up;  ///< It has no rows if they alternate with the gate's.
  Matrix down;
  bool rounds = false;  ///< The checkpoint rounds the input of any of the three.
  bool may_round = false;
};

}  // namespace shardfit
