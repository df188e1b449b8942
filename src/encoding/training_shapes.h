#pragma once

#include <cstdint>

// What the planner and the devices must agree on in training.

namespace shardfit {

/// An operation on each value of a long array takes this many at a time.
constexpr int64_t kRuleRun = 4096;

/// The gradient of attention takes this many queries at a time, against the keys that they see.
constexpr int64_t kGradientQueries = 64;

}  // namespace shardfit
