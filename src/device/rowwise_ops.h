// Row-wise ops: the small forward ops that need no hand-written kernel, and everything that
// training needs apart from matmuls.
#pragma once

#include <variant>

#include "device/region.h"
#include "quant/op_params.h"
#include "quant/training_shapes.h"

/// Each op consists of `rows()` independent work items of about `width()` floats each. Regions hold
/// floats, except that indices are int32. The arithmetic for all devices is in
/// device/rowwise_forward.h and device/rowwise_training.h.
namespace shardfit::rowwise {

/// The shape of an elementwise op. The array is processed in chunks of `kElementwiseChunk` floats.
struct FlatShape {
  int64_t count = 0;

  constexpr int64_t rows() const { return ceil_div(count, kElementwiseChunk); }
  constexpr int64_t width() const { return count < kElementwiseChunk ? count : kElementwiseChunk; }
  constexpr Range chunk(int64_t row) const {
    return Range{row, row + 1}.scaled(kElementwiseChunk).intersect({0, count});
  }
};

/// The shape of an op on a row-major matrix.
struct RowShape {
  int64_t row_count = 0;
  int64_t row_width = 0;

  constexpr int64_t rows() const { return row_count; }
  constexpr int64_t width() const { return row_width; }
};

struct Fill : FlatShape {
  Region out;
  float value = 0;
};

/// Converts an unquantized vector to floats and adds `offset`.
struct Upcast : FlatShape {
  Weight in;
  float offset = 0;
  Region out;
};

/// Row i of `out` becomes row `indices[i]` of `in`.
struct Gather : RowShape {
  Region in;
  Region indices;
  Region out;
};

/// Adds `scale` times row i of `in` to row `indices[i]` of `out`. Negative indices are skipped. An
/// index may repeat, so the work is divided by columns.
struct Scatter {
  static constexpr int64_t kColumns = 128;

  int64_t count = 0;
  int64_t columns = 0;
  Region in;
  Region indices;
  float scale = 1;
  Region out;

  constexpr int64_t rows() const { return ceil_div(columns, kColumns); }
  static constexpr int64_t width() { return 4 * kColumns; }
};

/// Copies a strided slice of `in` to a strided slice of `out`. A row is one period of each slice.
struct StridedCopy : RowShape {
  Region in;
  StridedSlice from;
  Region out;
  StridedSlice to;
  bool accumulate = false;
};

struct WeightlessRmsNorm : RowShape {
  Region in;
  float epsilon = 0;
  Region out;
};

/// Multiplies `in` by the scalar `factor`.
struct Scale : RowShape {
  Region in;
  Weight factor;
  Region out;
};

/// Exact (erf) GELU: x times the normal CDF of x.
struct ExactGelu : RowShape {
  Region in;
  Region out;
};

/// Multiplies `in` by sigmoid(`gates`). There is one gate per value, or one per row if
/// `has_one_gate`.
struct SigmoidGate : RowShape {
  Region gates;
  bool has_one_gate = false;
  Region in;
  Region out;
};

/// Computes the scores for group-limited MoE routing (DeepSeek-V3): sigmoid(score) + bias. Experts
/// outside the best groups get a very low score, so the top-k that follows skips them.
struct GroupedTopK : RowShape {
  Region scores;
  Weight bias;
  ExpertGroups grouping;
  Region out;
};

/// Replaces the router's top-k weights, either with the sigmoids of `scores` or with the old
/// weights times `expert_scales`. Exactly one of `scores` and `expert_scales` is set. A row is one
/// token.
struct RouterWeights : RowShape {
  static constexpr float kEpsilon = 1e-20F;

  Region routed;
  int64_t num_experts = 0;
  Region scores;
  Weight expert_scales;
  RouterWeightParams params;
  Region out;
};

/// The backward pass of RMSNorm or LayerNorm. A row is one normalized group.
struct NormGradient : RowShape {
  Region in;
  Region weight;
  NormParams params;
  Region out_gradient;
  Region in_gradient;  ///< May be empty.
  bool accumulate = false;
  Region weight_gradient_terms;  ///< If not empty, receives rows whose sum is the gradient of the
                                 ///< weight.
};

/// The backward pass of SwiGLU or GeGLU, in an MLP or an expert. In `gates`, `ups` and their
/// gradients, consecutive values are `stride` floats apart. The gradients may overwrite `gates` and
/// `ups` in place.
struct GateGradient : FlatShape {
  Region gates;
  Region ups;
  int64_t stride = 1;
  Epilogue function = Epilogue::silu_gate;
  GluParams gating;
  Region out_gradient;  ///< Overwritten with the forward output of the gate.
  Region gate_gradients;
  Region up_gradients;
};

struct ExactGeluGradient : FlatShape {
  Region in;
  Region out_gradient;
  Region in_gradient;
};

/// The backward pass of the tanh approximation of GELU, or of a soft cap.
struct UnaryGradient : FlatShape {
  Region in;
  UnaryOp function;
  Region out_gradient;
  Region in_gradient;
};

/// The backward pass of the attention softmax. A row is one query of one head, with one column per
/// key. It works in place. `scores` holds the query-key dot products on entry, and the attention
/// weights on return. `gradients` holds the gradients of the weights on entry, and the gradients of
/// the dot products on return.
struct AttentionScoreGradient : RowShape {
  Region scores;
  Region gradients;
  int64_t queries = 0;    ///< Number of rows per head.
  int64_t first_key = 0;  ///< The column of the first query's own token.
  int64_t window = 0;
  float scale = 0;
  float soft_cap = 0;
  // These fields are used only with attention sinks. `sink_terms` receives one row of `heads`
  // floats per query. The sum of those rows is the gradient of `sinks`. This op's head i is at
  // index i * `head_stride`, both in `sinks` and in each row.
  Region sinks;
  Region sink_terms;
  int64_t head_stride = 1;
  int64_t heads = 0;
};

/// The backward pass of `op::MoeCombine`. A row is one routed expert of one token.
struct MoeCombineGradient : RowShape {
  Region in;
  Region routed;
  int64_t top_k = 1;
  Region out_gradient;
  Region in_gradient;
  Region routed_gradients;  ///< Only the `weight` fields are written.
};

/// The backward pass of `op::Route`. A row is one token, with one column per expert.
struct RouteGradient : RowShape {
  Region scores;
  Region routed;
  RouterParams routing;
  Region routed_gradients;
  Region score_gradients;
};

/// The backward pass of `RouterWeights`. A row is one token, with one column per expert.
struct RouterWeightsGradient : RowShape {
  RouterWeights forward;
  Region out_gradient;
  Region routed_gradients;  ///< Written only if the forward op has `expert_scales`.
  /// Receives the gradients of the scores, or rows whose sum is the gradient of `expert_scales`.
  /// May be empty.
  Region terms;
};

/// Computes the loss of each row, and overwrites its logits with `scale` times their gradient.
/// Without `teacher`, the loss is the cross-entropy with the token id in `targets`. With `teacher`,
/// it is the KL divergence from the teacher's logits, which are overwritten too.
struct Loss : RowShape {
  Region logits;
  Region targets;
  Region teacher;
  float scale = 1;
  Region losses;
};

/// Computes the sum of squares of each chunk, for the gradient norm. If `mask` is set, it first
/// zeroes the gradients where the mask is zero.
struct SumOfSquares : FlatShape {
  Region gradients;
  Region mask;
  Region sums;
};

/// One AdamW step. It also zeroes the gradients.
struct AdamW : FlatShape {
  static constexpr double kBeta1 = 0.9;
  static constexpr double kBeta2 = 0.999;
  static constexpr float kEpsilon = 1e-8F;

  Region weights;
  Region gradients;
  Region exp_avg;
  Region exp_avg_sq;
  float clip_scale = 1;                 ///< Gradient clipping factor.
  float decay_factor = 1;               ///< Multiplies each weight, for weight decay.
  float step_size = 0;                  ///< Learning rate / (1 - beta1^t).
  float inv_sqrt_bias_correction2 = 1;  ///< 1 / sqrt(1 - beta2^t).
};

using Any =
    std::variant<Fill, Upcast, Gather, Scatter, StridedCopy, WeightlessRmsNorm, Scale, ExactGelu,
                 SigmoidGate, GroupedTopK, RouterWeights, NormGradient, GateGradient,
                 ExactGeluGradient, UnaryGradient, AttentionScoreGradient, MoeCombineGradient,
                 RouteGradient, RouterWeightsGradient, Loss, SumOfSquares, AdamW>;

inline int64_t rows_of(const Any& any) {
  return std::visit([](const auto& typed) { return typed.rows(); }, any);
}

}  // namespace shardfit::rowwise
