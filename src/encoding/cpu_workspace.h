#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/numeric.h"
#include "encoding/matrix.h"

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

/// The most scales in a row of weights that the tuned kernels hold as floats.
constexpr int64_t kMostGroups = 2048;

/// Whether a product rounds its input to integers, and sums in them.
constexpr bool rounds_input(const Matrix& matrix, bool may_round) {
  const int64_t group = matrix.scaling.group;
  return may_round && matrix.encoding >= Encoding::e2m1 && matrix.encoding <= Encoding::uint4 &&
         matrix.groups() <= kMostGroups &&
         (matrix.groups() == 1 || (group >= 16 && std::has_single_bit(uint64_t(group))));
}

/// Where the parts of one token's rounded input lie, in bytes. First come its integers, padded with
/// zeros: 16 bits for each 8-bit weight, or 8 and a share of a multiplier for each 4-bit one.
struct RoundedRow {
  constexpr explicit RoundedRow(const Matrix& matrix)
      : columns(round_up(matrix.columns, 128)),
        sums(columns * (bits_of(matrix.encoding) == 4 ? 3 : 4) / 2),
        unit(sums + 4 * round_up(matrix.groups(), 16)),
        bytes(unit + 64) {}

  int64_t columns;
  int64_t sums;  ///< A float for each group of the weight, in units.
  int64_t unit;  ///< One float: what an integer of 1 stands for.
  int64_t bytes;
};

/// What a product needs for each row of its input, to hold it rounded or reordered. A device's
/// workspace is `thread_workspace_bytes` for each thread, and the largest of these for each token.
constexpr uint64_t staged_row_bytes(const Matrix& matrix, bool may_round) {
  if (rounds_input(matrix, may_round)) return RoundedRow(matrix).bytes;
  return matrix.scaling.reordered ? round_up(matrix.columns, 16) * sizeof(float) : 0;
}

}  // namespace shardfit::cpu
