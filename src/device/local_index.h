// Helpers for embedding rows and experts that are sharded across ranks.
#pragma once

#include "quant/op_params.h"

namespace shardfit {

/// Converts the global index of an embedding row or expert to this rank's local index. Returns -1
/// if another rank holds it.
constexpr int64_t local_index(const Range& local_range, int64_t index) {
  static_assert(RoutedExpert::kRemote == -1);
  return local_range.contains(index) ? index - local_range.begin : -1;
}

constexpr bool is_remote(const RoutedExpert& routed) {
  return routed.expert == RoutedExpert::kRemote;
}

}  // namespace shardfit
