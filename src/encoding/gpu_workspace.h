// Workspace sizes of the GPU kernels. They are pure functions, so the planner can count them
// without a GPU. With less workspace the kernels run more slowly, down to the minimums noted below.

#pragma once

#include <algorithm>
#include <cstdint>

#include "base/limits.h"
#include "encoding/expert_shape.h"
#include "encoding/matrix.h"

namespace shardfit::gpu {

/// A matmul with up to this many input rows reads the weights in place (GEMV). A larger one goes to
/// cuBLAS.
constexpr int64_t kDirectRows = 8;
/// A decoded tile of weights should still be in the L2 cache when cuBLAS reads it.
constexpr uint64_t kTileBytes = 32 * kMiB;
/// cuBLAS is fastest on arrays that start at a multiple of this.
constexpr uint64_t kArrayAlignment = 256;

/// Returns the type in which cuBLAS gets both operands of a matmul.
constexpr Encoding product_encoding(Encoding weights, bool may_round) {
  if (!may_round) return Encoding::f32;
  return weights == Encoding::f32 || weights == Encoding::f16 ? weights : Encoding::bf16;
}

/// Returns the aligned size of an array of floats or int32s.
constexpr uint64_t array_bytes(int64_t count) {
  return round_up<uint64_t>(count * sizeof(float), kArrayAlignment);
}

/// Returns the size of the input rows as 16-bit floats, followed by one scale for each row.
constexpr uint64_t narrowed_bytes(int64_t rows, int64_t columns) {
  return round_up<uint64_t>(rows * columns * 2, kArrayAlignment) + array_bytes(rows);
}

/// Returns the size of the permuted input for an `act_order` weight. The matmul cannot run without
/// this space.
constexpr uint64_t reordered_bytes(int64_t rows, const Matrix& weights) {
  return weights.scaling.reordered ? array_bytes(rows * weights.columns) : 0;
}

constexpr uint64_t product_workspace_bytes(int64_t rows, const Matrix& weights, bool may_round) {
  const Matrix tile{product_encoding(weights.encoding, may_round), weights.rows, weights.columns};
  uint64_t bytes = reordered_bytes(rows, weights);
  if (rows > kDirectRows) {
    if (tile.encoding != Encoding::f32) bytes += narrowed_bytes(rows, weights.columns);
    if (tile.encoding != weights.encoding) bytes += std::min(tile.bytes(), kTileBytes);
  }
  return bytes == 0 ? 0 : kArrayAlignment + bytes;
}

/// Size in bytes of each buffer of an MoE layer whose rows are sorted by expert on the host.
struct SortedArrays {
  constexpr SortedArrays(const ExpertShape& shape, int64_t rows)
      : indices(array_bytes(rows)),
        outer(array_bytes(rows * shape.down.rows)),
        inner(array_bytes(rows * shape.down.columns)),
        rounded(shape.rounds ? std::max(outer, inner) : 0) {}

  constexpr uint64_t bytes() const { return indices + outer + 3 * inner + rounded; }

  uint64_t indices;
  uint64_t outer;  ///< Holds the inputs, and later the outputs.
  uint64_t inner;  ///< One of three buffers: gate output, up output and down input.
  uint64_t rounded;
};

/// Returns the workspace for `rows` sorted rows. The layer needs at least that of one row.
constexpr uint64_t sorted_workspace_bytes(const ExpertShape& shape, int64_t rows) {
  const auto product = [&](const Matrix& weights) {
    return weights.rows == 0 ? 0 : product_workspace_bytes(rows, weights, shape.may_round);
  };
  return SortedArrays(shape, rows).bytes() +
         std::max({product(shape.gate), product(shape.up), product(shape.down)});
}

/// Returns whether one kernel launch can multiply the same, unpermuted input by both weights.
constexpr bool are_read_alike(const Matrix& a, const Matrix& b) {
  return a.encoding == b.encoding && a.scaling.group == b.scaling.group &&
         a.scaling.zero_points == b.scaling.zero_points && !a.scaling.reordered &&
         !b.scaling.reordered;
}

/// Size in bytes of each buffer that one token needs when the kernels look up its experts on the
/// GPU.
struct RoutedArrays {
  constexpr explicit RoutedArrays(const ExpertShape& shape)
      : inner(array_bytes(shape.chosen * shape.down.columns)) {
    const uint64_t any_input = std::max(inner, array_bytes(shape.chosen * shape.down.rows));
    if (shape.up.rows > 0 && (shape.rounds || !are_read_alike(shape.gate, shape.up))) ups = inner;
    if (shape.rounds) rounded = any_input;
    if (shape.gate.scaling.reordered || shape.up.scaling.reordered ||
        shape.down.scaling.reordered) {
      reordered = any_input;
    }
  }

  constexpr uint64_t bytes() const { return inner + ups + rounded + reordered; }

  uint64_t inner;    ///< The input of the down projection.
  uint64_t ups = 0;  ///< Zero unless gate and up need separate launches.
  uint64_t rounded = 0;
  uint64_t reordered = 0;
};

/// Returns the workspace with which each expert's weights are read only once. It is enough because
/// no expert gets more rows than there are tokens.
constexpr uint64_t experts_workspace_bytes(const ExpertShape& shape, int64_t most_tokens) {
  const uint64_t routed = std::min(most_tokens, kDirectRows) * RoutedArrays(shape).bytes();
  return kArrayAlignment + std::max(routed, sorted_workspace_bytes(shape, most_tokens));
}

/// In attention, a warp processes `kQueryTile` query rows against `kContextStep` tokens at a time.
constexpr int64_t kQueryTile = 8;
constexpr int64_t kContextStep = 64;
/// Attention splits the context until about this many warps have work, and then merges their
/// partial results.
constexpr int64_t kAttentionWarps = 2048;
constexpr int64_t kMostSplits = 256;

/// Size of one partial attention result. It holds the weighted sum of the values, then the row's
/// maximum score and softmax denominator.
constexpr int64_t partial_floats(int64_t head_dim) {
  return head_dim + 2;
}

constexpr int64_t most_splits(int64_t context) {
  return std::min(ceil_div(context, kContextStep), kMostSplits);
}

constexpr uint64_t attention_workspace_bytes(int64_t query_rows, int64_t head_dim,
                                             int64_t context) {
  if (most_splits(context) == 1) return 0;
  return std::min(query_rows * most_splits(context), kAttentionWarps * kQueryTile) *
         partial_floats(head_dim) * sizeof(float);
}

/// The sampler's workspace holds the result, followed by the tokens that get a repetition penalty.
constexpr uint64_t kPickBytes = 16;
constexpr uint64_t sampling_workspace_bytes(int64_t penalized) {
  return kPickBytes + penalized * sizeof(TokenId);
}

}  // namespace shardfit::gpu
