// Workspace sizes of the GPU kernels. They are pure functions, so the planner can count them
// without a GPU. With less workspace the kernels run more slowly, down to the minimums noted below.

#pragma once

#include <algorithm>
#include <cstdint>

#include "base/limits.h"
#include "quant/matrix.h"
#include "quant/moe_shape.h"

namespace shardfit::gpu {

/// A matmul with up to this many input rows reads the weights in place (GEMV). A larger one goes to
/// cuBLAS.
constexpr int64_t kMaxGemvRows = 8;
/// A decoded tile of weights should still be in the L2 cache when cuBLAS reads it.
constexpr uint64_t kTileBytes = 32 * kMiB;
/// cuBLAS is fastest on arrays that start at a multiple of this.
constexpr uint64_t kArrayAlignment = 256;

/// Returns the dtype of both operands of a cuBLAS matmul.
constexpr Encoding gemm_encoding(Encoding weights, bool quantize_activations) {
  if (!quantize_activations) return Encoding::f32;
  return weights == Encoding::f32 || weights == Encoding::f16 ? weights : Encoding::bf16;
}

/// Returns the aligned size of an array of floats or int32s.
constexpr uint64_t array_bytes(int64_t count) {
  return round_up<uint64_t>(count * sizeof(float), kArrayAlignment);
}

/// Returns the size of the input rows as 16-bit floats, followed by one scale for each row.
constexpr uint64_t downcast_bytes(int64_t rows, int64_t columns) {
  return round_up<uint64_t>(rows * columns * 2, kArrayAlignment) + array_bytes(rows);
}

/// Returns the size of the permuted input for an `act_order` weight. The matmul cannot run without
/// this space.
constexpr uint64_t permuted_bytes(int64_t rows, const Matrix& weights) {
  return weights.scaling.act_order ? array_bytes(rows * weights.columns) : 0;
}

constexpr uint64_t matmul_workspace_bytes(int64_t rows, const Matrix& weights,
                                          bool quantize_activations) {
  const Matrix tile{gemm_encoding(weights.encoding, quantize_activations), weights.rows,
                    weights.columns};
  uint64_t bytes = permuted_bytes(rows, weights);
  if (rows > kMaxGemvRows) {
    if (tile.encoding != Encoding::f32) bytes += downcast_bytes(rows, weights.columns);
    if (tile.encoding != weights.encoding) bytes += std::min(tile.bytes(), kTileBytes);
  }
  return bytes == 0 ? 0 : kArrayAlignment + bytes;
}

/// Size in bytes of each buffer of an MoE layer whose rows are sorted by expert on the host.
struct SortedMoeBuffers {
  constexpr SortedMoeBuffers(const MoeShape& shape, int64_t rows)
      : indices(array_bytes(rows)),
        hidden(array_bytes(rows * shape.down.rows)),
        intermediate(array_bytes(rows * shape.down.columns)),
        quantized(shape.has_fake_quant ? std::max(hidden, intermediate) : 0) {}

  constexpr uint64_t bytes() const { return indices + hidden + 3 * intermediate + quantized; }

  uint64_t indices;
  uint64_t hidden;        ///< Holds the inputs, and later the outputs.
  uint64_t intermediate;  ///< One of three buffers: gate output, up output and down input.
  uint64_t quantized;
};

/// Returns the workspace for `rows` rows that are sorted by expert. An MoE layer cannot run with
/// less than the workspace for one row.
constexpr uint64_t sorted_workspace_bytes(const MoeShape& shape, int64_t rows) {
  const auto matmul = [&](const Matrix& weights) {
    return weights.rows == 0 ? 0
                             : matmul_workspace_bytes(rows, weights, shape.quantize_activations);
  };
  return SortedMoeBuffers(shape, rows).bytes() +
         std::max({matmul(shape.gate), matmul(shape.up), matmul(shape.down)});
}

/// Returns whether one kernel launch can multiply the same, unpermuted input by both weights.
constexpr bool can_share_launch(const Matrix& a, const Matrix& b) {
  return a.encoding == b.encoding && a.scaling.group == b.scaling.group &&
         a.scaling.zero_points == b.scaling.zero_points && !a.scaling.act_order &&
         !b.scaling.act_order;
}

/// Buffer sizes for an MoE layer whose kernels look up the experts on the GPU, in bytes per token.
struct RoutedMoeBuffers {
  constexpr explicit RoutedMoeBuffers(const MoeShape& shape)
      : intermediate(array_bytes(shape.top_k * shape.down.columns)) {
    const uint64_t any_input = std::max(intermediate, array_bytes(shape.top_k * shape.down.rows));
    if (shape.up.rows > 0 && (shape.has_fake_quant || !can_share_launch(shape.gate, shape.up)))
      ups = intermediate;
    if (shape.has_fake_quant) quantized = any_input;
    if (shape.gate.scaling.act_order || shape.up.scaling.act_order ||
        shape.down.scaling.act_order) {
      permuted = any_input;
    }
  }

  constexpr uint64_t bytes() const { return intermediate + ups + quantized + permuted; }

  uint64_t intermediate;  ///< The input of the down projection.
  uint64_t ups = 0;       ///< Zero unless gate and up need separate launches.
  uint64_t quantized = 0;
  uint64_t permuted = 0;
};

/// Returns enough workspace to read each expert's weights only once. Room for `max_tokens` rows
/// suffices, because a token is routed to an expert at most once.
constexpr uint64_t moe_workspace_bytes(const MoeShape& shape, int64_t max_tokens) {
  const uint64_t routed = std::min(max_tokens, kMaxGemvRows) * RoutedMoeBuffers(shape).bytes();
  return kArrayAlignment + std::max(routed, sorted_workspace_bytes(shape, max_tokens));
}

/// In attention, a warp processes `kQueryTile` query rows against `kContextStep` tokens at a time.
constexpr int64_t kQueryTile = 8;
constexpr int64_t kContextStep = 64;
/// Attention splits the context until about this many warps have work, and then merges their
/// partial results.
constexpr int64_t kAttentionWarps = 2048;
constexpr int64_t kMaxSplits = 256;

/// Size of one partial attention result. It holds the weighted sum of the values, then the row's
/// maximum score and softmax denominator.
constexpr int64_t partial_floats(int64_t head_dim) {
  return head_dim + 2;
}

constexpr int64_t max_splits(int64_t context) {
  return std::min(ceil_div(context, kContextStep), kMaxSplits);
}

constexpr uint64_t attention_workspace_bytes(int64_t query_rows, int64_t head_dim,
                                             int64_t context) {
  if (max_splits(context) == 1) return 0;
  return std::min(query_rows * max_splits(context), kAttentionWarps * kQueryTile) *
         partial_floats(head_dim) * sizeof(float);
}

/// The sampler's workspace holds the result, followed by the ids of the tokens that get a
/// repetition penalty.
constexpr uint64_t kSampleResultBytes = 16;
constexpr uint64_t sampling_workspace_bytes(int64_t penalized) {
  return kSampleResultBytes + penalized * sizeof(TokenId);
}

}  // namespace shardfit::gpu
