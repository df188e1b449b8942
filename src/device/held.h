// Helpers for embedding rows and experts that are sharded across ranks.
#pragma once

#include "quant/op_params.h"

namespace shardfit {

/// Converts the global index of an embedding row or expert to this rank's local index. Returns -1
/// if another rank holds it.
constexpr int64_t index_among(const Range& held, int64_t index) {
  static_assert(RoutedExpert::kRemote == -1);
  return held.contains(index) ? index - held.begin : -1;
}

constexpr bool is_elsewhere(const RoutedExpert& choice) {
  return choice.expert == RoutedExpert::kRemote;
}

}  // namespace shardfit
