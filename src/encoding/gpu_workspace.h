#pragma once

#include <algorithm>
#include <cstdint>

#include "base/limits.h"
#include "encoding/expert_shape.h"
#include "encoding/matrix.h"

/// The scratch of the GPU kernels as pure functions, so that a plan counts it without a device.
/// They work with less, only more slowly.
namespace shardfit::gpu {

/// Products of up to this many rows read weights in place; larger ones go to cuBLAS.
constexpr int64_t kDirectRows = 8;
/// A decoded tile of weights should still be in the second-level cache when it is multiplied.
constexpr uint64_t kTileBytes = 32 * kMiB;
/// cuBLAS is fastest on arrays that start at a multiple of this.
constexpr uint64_t kArrayAlignment = 256;

/// The type in which cuBLAS gets both sides of a product.
constexpr Encoding product_encoding(Encoding weights, bool may_round) {
  if (!may_round) return Encoding::f32;
  return weights == Encoding::f32 || weights == Encoding::f16 ? weights : Encoding::bf16;
}

/// Of floats or int32s.
constexpr uint64_t array_bytes(int64_t count) {
  return round_up<uint64_t>(count * sizeof(float), kArrayAlignment);
}

/// Rows of 16-bit inputs, then a scale for each.
constexpr uint64_t narrowed_bytes(int64_t rows, int64_t columns) {
  return round_up<uint64_t>(rows * columns * 2, kArrayAlignment) + array_bytes(rows);
}

/// The inputs, for a weight that has its columns in another order. This is a must.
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

/// The arrays for rows that are sorted by expert, with the bytes of each.
struct SortedArrays {
  constexpr SortedArrays(const ExpertShape& shape, int64_t rows)
      : indices(array_bytes(rows)),
        outer(array_bytes(rows * shape.down.rows)),
        inner(array_bytes(rows * shape.down.columns)),
        rounded(shape.rounds ? std::max(outer, inner) : 0) {}

  constexpr uint64_t bytes() const { return indices + outer + 3 * inner + rounded; }

  uint64_t indices;
  uint64_t outer;  ///< The inputs, and later the outputs.
  uint64_t inner;  ///< There are three: from the gate, from up, and for down.
  uint64_t rounded;
};

/// Enough for one row is a must.
constexpr uint64_t sorted_workspace_bytes(const ExpertShape& shape, int64_t rows) {
  const auto product = [&](const Matrix& weights) {
    return weights.rows == 0 ? 0 : product_workspace_bytes(rows, weights, shape.may_round);
  };
  return SortedArrays(shape, rows).bytes() +
         std::max({product(shape.gate), product(shape.up), product(shape.down)});
}

/// Whether one launch can multiply by both, with one input as it is.
constexpr bool are_read_alike(const Matrix& a, const Matrix& b) {
  return a.encoding == b.encoding && a.scaling.group == b.scaling.group &&
         a.scaling.zero_points == b.scaling.zero_points && !a.scaling.reordered &&
         !b.scaling.reordered;
}

/// The arrays that one token needs where kernels find its experts by themselves.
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

  uint64_t inner;    ///< The inputs of down.
  uint64_t ups = 0;  ///< Only if the gate and up take a launch each.
  uint64_t rounded = 0;
  uint64_t reordered = 0;
};

/// No expert has more rows than there are tokens, so with this much each is read once.
constexpr uint64_t experts_workspace_bytes(const ExpertShape& shape, int64_t most_tokens) {
  const uint64_t routed = std::min(most_tokens, kDirectRows) * RoutedArrays(shape).bytes();
  return kArrayAlignment + std::max(routed, sorted_workspace_bytes(shape, most_tokens));
}

/// In attention, a warp takes this many query rows through this many tokens at a time.
constexpr int64_t kQueryTile = 8;
constexpr int64_t kContextStep = 64;
/// A context is split until about this many warps have work, leaving partial results to merge.
constexpr int64_t kAttentionWarps = 2048;
constexpr int64_t kMostSplits = 256;

/// Weighted sums, then the row's largest score and total weight.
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

/// The result, then the tokens that a repetition penalty falls on.
constexpr uint64_t kPickBytes = 16;
constexpr uint64_t sampling_workspace_bytes(int64_t penalized) {
  return kPickBytes + penalized * sizeof(TokenId);
}

}  // namespace shardfit::gpu
