// Helpers for embedding rows and experts that are sharded across ranks.
#pragma once

#include "encoding/operands.h"

namespace shardfit {

/// Converts the global index of an embedding row or expert to this rank's local index. Returns -1
/// if another rank holds it.
constexpr int64_t index_among(const Range& held, int64_t index) {
  static_assert(Choice::kElsewhere == -1);
  return held.contains(index) ? index - held.begin : -1;
}

constexpr bool is_elsewhere(const Choice& choice) {
  return choice.expert == Choice::kElsewhere;
}

}  // namespace shardfit
