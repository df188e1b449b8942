// Workspace sizes of the CPU kernels. They are pure functions, so the planner can count them
// without a device.

#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "base/numeric.h"
#include "quant/matrix.h"
#include "quant/moe_shape.h"

namespace shardfit::cpu {

/// A float matmul with up to this many input rows reads the weights in place (GEMV). A larger one
/// first dequantizes the weights, one cache-sized block (panel) at a time.
constexpr int64_t kMaxGemvRows = 24;
/// A panel of decoded weights fills half of a 512 KiB L2 cache.
constexpr int64_t kPanelFloats = int64_t{64} * 1024;
/// The most weight rows that one register tile spans, on any instruction set.
constexpr int64_t kMaxTileRows = 64;

/// Number of query rows that attention processes together.
constexpr int64_t kQueryTile = 6;
/// From this context length on, attention splits the context among threads and merges their partial
/// results.
constexpr int64_t kSplitContext = 256;
constexpr int64_t kPartialsPerThread = 16;
constexpr int64_t kMaxHeadDim = 512;
/// In an MLA cache, a key is a value followed by a RoPE part.
constexpr int64_t kMaxKeyDim = kMaxHeadDim + 128;

/// Size of one partial attention result, rounded up to whole cache lines. It holds the weighted
/// sums of the values, then each row's maximum score and softmax denominator.
constexpr int64_t partial_floats(int64_t head_dim) {
  return round_up(kQueryTile * (head_dim + 2), 16);
}

constexpr uint64_t thread_workspace_bytes(int64_t rows, int64_t widest_input, int64_t head_dim,
                                          int64_t context) {
  const int64_t panel =
      rows <= kMaxGemvRows ? 0 : std::min(kPanelFloats, kMaxTileRows * round_up(widest_input, 16));
  const int64_t partials =
      context < kSplitContext ? 0 : kPartialsPerThread * partial_floats(head_dim);
  return std::max(panel, partials) * sizeof(float);
}

/// A matmul's input is quantized in blocks of this many columns.
constexpr int64_t kBlockColumns = 128;
constexpr int64_t kSegmentInfoBytes = 20;

/// Returns the length of a segment: the most columns of a block that share one weight scale.
constexpr int64_t segment_columns(const Matrix& matrix) {
  if (!is_quantized(matrix.encoding) || matrix.groups() == 1) return kBlockColumns;
  return std::gcd(matrix.scaling.group, kBlockColumns);
}

/// Returns whether a matmul with this weight quantizes its input. For bf16 and FP8 weights, it
/// needs a CPU with bf16 instructions.
constexpr bool quantizes_input(const Matrix& matrix, bool quantize_activations, bool has_bf16) {
  if (!quantize_activations || matrix.encoding < Encoding::bf16) return false;
  if (matrix.encoding <= Encoding::e4m3 && (!has_bf16 || matrix.scaling.zero_points)) return false;
  return segment_columns(matrix) >= 16;
}

/// Returns the most that one staged input row takes on any CPU. A staged row is a quantized or
/// permuted copy of the row.
constexpr uint64_t staged_row_bytes(const Matrix& matrix, bool quantize_activations) {
  const int64_t permuted = matrix.scaling.act_order ? round_up(matrix.columns, 16) * 4 : 0;
  if (!quantizes_input(matrix, quantize_activations, true)) return permuted;
  const int64_t columns = round_up(matrix.columns, kBlockColumns);
  if (matrix.encoding <= Encoding::e4m3) return std::max(permuted, 2 * columns);
  return columns * (bits_of(matrix.encoding) <= 4 ? 1 : 2) +
         round_up(columns / segment_columns(matrix) * kSegmentInfoBytes, 64);
}

/// Returns whether weights `a` and `b` can use the same staged input. The weights must have the
/// same number of columns.
constexpr bool can_share_staged_input(const Matrix& a, const Matrix& b) {
  return a.encoding == b.encoding && segment_columns(a) == segment_columns(b) &&
         !a.scaling.act_order && !b.scaling.act_order;
}

/// Byte layout of the scratch memory of an MoE layer. Experts run in batches. The experts of one
/// batch have at most `rows` tokens in total.
struct MoeScratch {
  /// An array with one row for each token of an expert batch.
  struct Array {
    uint64_t offset = 0;
    uint64_t row_bytes = 0;
  };
  /// The arrays of one projection (gate, up or down).
  struct Arrays {
    Array in;
    Array staged;
    Array out;
  };

  constexpr MoeScratch(const MoeShape& shape, int64_t tokens)
      : rows(std::max(tokens, shape.top_k)) {
    const auto floats = [&](int64_t width) { return take(rows, width * sizeof(float)); };
    const auto staged = [&](const Matrix& matrix) {
      return take(rows, staged_row_bytes(matrix, shape.quantize_activations));
    };
    ends = take(shape.experts, sizeof(int32_t)).offset;
    groups = take(shape.experts + 1, kGroupBytes).offset;
    assignments = take(tokens * shape.top_k, sizeof(int32_t)).offset;

    gate = {floats(shape.gate.columns), staged(shape.gate), floats(shape.gate.rows)};
    const bool interleaved = shape.up.rows == 0;
    up = {gate.in, gate.staged, floats(shape.up.rows)};
    if (!interleaved && shape.has_fake_quant) up.in = floats(shape.up.columns);
    const bool alike =
        !shape.has_fake_quant && can_share_staged_input(shape.gate, shape.up) &&
        gate.staged.row_bytes == staged_row_bytes(shape.up, shape.quantize_activations);
    if (!interleaved && !alike) up.staged = staged(shape.up);
    down = {interleaved ? floats(shape.down.columns) : gate.out, staged(shape.down), gate.in};
  }

  static constexpr uint64_t kGroupBytes = 3 * sizeof(int64_t);

  int64_t rows;
  uint64_t ends = 0;         ///< An int32 for each expert, for sorting.
  uint64_t groups = 0;       ///< The experts that have tokens, and an end marker.
  uint64_t assignments = 0;  ///< An int32 for each (token, expert) pair, sorted by expert.
  Arrays gate;
  Arrays up;
  Arrays down;
  uint64_t bytes = 0;

 private:
  constexpr Array take(int64_t count, uint64_t row_size) {
    const Array array{bytes, row_size};
    bytes += round_up(count * row_size, 64);
    return array;
  }
};

/// Returns the scratch bytes of an MoE layer. A device's workspace is `thread_workspace_bytes` for
/// each thread, plus the most that any one op needs. An MoE op needs this amount. A matmul needs
/// `staged_row_bytes` for each token.
constexpr uint64_t moe_workspace_bytes(const MoeShape& shape, int64_t max_tokens) {
  return MoeScratch(shape, max_tokens).bytes;
}

}  // namespace shardfit::cpu
