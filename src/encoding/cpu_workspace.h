#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/numeric.h"
#include "encoding/expert_shape.h"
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
/// A latent cache's keys are longer than its values by their rotated part.
constexpr int64_t kLargestKey = kLargestHeadDim + 128;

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

/// What a product needs for each row of its input, to hold it rounded or reordered.
constexpr uint64_t staged_row_bytes(const Matrix& matrix, bool may_round) {
  if (rounds_input(matrix, may_round)) return RoundedRow(matrix).bytes;
  return matrix.scaling.reordered ? round_up(matrix.columns, 16) * sizeof(float) : 0;
}

/// Whether an input that was staged for one weight serves another of as many columns.
constexpr bool stages_alike(const Matrix& a, const Matrix& b) {
  return bits_of(a.encoding) == bits_of(b.encoding) && a.scaling.group == b.scaling.group &&
         !a.scaling.reordered && !b.scaling.reordered;
}

/// Where the scratch of a layer's experts lies, in bytes. They run in waves: as many experts at
/// once as have `rows` tokens between them.
struct ExpertScratch {
  /// A row for each token of a wave.
  struct Array {
    uint64_t offset = 0;
    uint64_t row_bytes = 0;
  };
  /// Of one projection.
  struct Arrays {
    Array in;
    Array staged;
    Array out;
  };

  constexpr ExpertScratch(const ExpertShape& shape, int64_t tokens)
      : rows(std::max(tokens, shape.chosen)) {
    const auto floats = [&](int64_t width) { return take(rows, width * sizeof(float)); };
    const auto staged = [&](const Matrix& matrix) {
      return take(rows, staged_row_bytes(matrix, shape.may_round));
    };
    ends = take(shape.experts, sizeof(int32_t)).offset;
    groups = take(shape.experts + 1, kGroupBytes).offset;
    choices = take(tokens * shape.chosen, sizeof(int32_t)).offset;

    gate = {floats(shape.gate.columns), staged(shape.gate), floats(shape.gate.rows)};
    const bool interleaved = shape.up.rows == 0;
    up = {gate.in, gate.staged, floats(shape.up.rows)};
    if (!interleaved && shape.rounds) up.in = floats(shape.up.columns);
    const bool alike = !shape.rounds && stages_alike(shape.gate, shape.up) &&
                       gate.staged.row_bytes == staged_row_bytes(shape.up, shape.may_round);
    if (!interleaved && !alike) up.staged = staged(shape.up);
    down = {interleaved ? floats(shape.down.columns) : gate.out, staged(shape.down), gate.in};
  }

  static constexpr uint64_t kGroupBytes = 3 * sizeof(int64_t);

  int64_t rows;
  uint64_t ends = 0;     ///< An int32 for each expert, for sorting.
  uint64_t groups = 0;   ///< The experts that have work, and one that ends the list.
  uint64_t choices = 0;  ///< An int32 for each choice, in the order of the experts.
  Arrays gate;
  Arrays up;
  Arrays down;
  uint64_t bytes = 0;

 private:
  constexpr Array take(int64_t count, uint64_t each) {
    const Array array{bytes, each};
    bytes += round_up(count * each, 64);
    return array;
  }
};

/// A device's workspace is `thread_workspace_bytes` for each thread, and the most that one step
/// needs: this, or `staged_row_bytes` for each token.
constexpr uint64_t experts_workspace_bytes(const ExpertShape& shape, int64_t most_tokens) {
  return ExpertScratch(shape, most_tokens).bytes;
}

}  // namespace shardfit::cpu
