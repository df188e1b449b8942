#pragma once

#include <algorithm>
#include <cstdint>

#include "base/numeric.h"

/// The scratch of the CPU kernels as pure functions, so that a plan counts it without a device.
namespace shardfit::cpu {

/// Products of up to this many rows read weights in place; larger ones decode panels of them.
constexpr int64_t kDirectRows = 24;
/// A panel fills half of a 512 KiB second-level cache.
constexpr int64_t kPanelFloats = int64_t{64} * 1024;
/// The most weight rows that one register tile spans, on any instruction set.
constexpr int64_t kWidestTile = 64;

/// Attention takes this many query rows together.
constexpr int64_t kQueryTile = 6;
/// It shares a context among threads from this length on, leaving partial results to merge.
constexpr int64_t kSplitContext = 256;
constexpr int64_t kPartialsPerThread = 8;
constexpr int64_t kLargestHeadDim = 512;

/// Weighted sums, then each row's largest score and total weight, in whole cache lines.
constexpr int64_t partial_floats(int64_t head_dim) {
  return round_up(kQueryTile * (head_dim + 2), 16);
}

constexpr uint64_t thread_workspace_bytes(int64_t rows, int64_t widest_input, int64_t head_dim,
                                          int64_t context) {
  const int64_t panel =
      rows <= kDirectRows ? 0 : std::min(kPanelFloats, kWidestTile * round_up(widest_input, 16));
  const int64_t partials =
      context < kSplitContext ? 0 : kPartialsPerThread * partial_floats(head_dim);
  return std::max(panel, partials) * sizeof(float);
}

}  // namespace shardfit::cpu
