// Chunk sizes of the training ops, which the planner and the devices must agree on.

#pragma once

#include <cstdint>

namespace shardfit {

/// An elementwise op processes a long array in chunks of this many values.
constexpr int64_t kElementwiseChunk = 4096;

/// The backward pass of attention processes this many queries at a time, against the keys that they
/// can see.
constexpr int64_t kAttentionBackwardQueries = 64;

}  // namespace shardfit
