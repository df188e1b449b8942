#pragma once

#include "encoding/operands.h"

namespace shardfit {

/// The number of a table's entry, or of an expert, among those that a rank holds. It is -1 for one
/// that is elsewhere.
constexpr int64_t index_among(const Range& held, int64_t index) {
  static_assert(Choice::kElsewhere == -1);
  return held.contains(index) ? index - held.begin : -1;
}

constexpr bool is_elsewhere(const Choice& choice) {
  return choice.expert == Choice::kElsewhere;
}

}  // namespace shardfit
