// The ops that a device runs. An op is a graph node bound to device memory.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "base/numeric.h"
#include "base/overloaded.h"
#include "device/region.h"
#include "device/rowwise_ops.h"
#include "quant/kv_layout.h"
#include "quant/matrix.h"
#include "quant/moe_shape.h"
#include "quant/op_params.h"

namespace shardfit {

/// Weights of one shape in evenly spaced slots, such as one projection of all experts in a layer.
struct StackedWeight {
  Region region;  ///< From the start of the first weight to the end of the last.
  Matrix matrix;
  uint64_t stride = 0;

  Weight at(int64_t slot) const { return {region.part(slot * stride, matrix.bytes()), matrix}; }
};

/// A row-major float matrix of `width` columns. The number of rows depends on the forward call.
struct Operand {
  Region region;
  RowKind rows = RowKind::tokens;
  int64_t width = 0;
};

/// The output of an op must not overlap any of its inputs.
namespace op {

/// Looks up each token in an embedding and multiplies the row by `scale`.
struct Embedding {
  Weight weight;
  /// If true, `weight` holds only the rows that this call needs, in token order.
  bool gathered = false;
  Operand out;
  bool by_position = false;  ///< Looks up by position instead of by token id.
  float scale = 1;
  /// The rows of the full embedding that this rank holds. Any other token gives zeros. With
  /// `gathered`, that token's row of `weight` is not read.
  Range local_rows{0, INT32_MAX};
};

/// RMSNorm or LayerNorm. A row is split into groups of the weight's length, and each group is
/// normalized separately.
struct Norm {
  Operand in;
  Weight weight;
  NormParams params;
  Operand out;
  std::optional<Weight> bias;
};

/// A linear layer. It writes one column of `out` per weight row, starting at `first_column`, so a
/// large weight can be applied one row block at a time.
struct Linear {
  Operand in;
  Weight weight;
  std::optional<Weight> bias;
  int64_t first_column = 0;
  Epilogue epilogue = Epilogue::none;
  Operand other;  ///< The epilogue's second input, shaped like `out`.
  Operand out;
  /// Allows the device to quantize the input to 8 or 16 bits where that is faster.
  bool quantize_activations = false;
};

/// Quantizes activations and dequantizes them back to floats. Non-finite values stay non-finite.
struct FakeQuant {
  Operand in;
  ActivationQuant params;
  // The static scale and zero point, for `Scope::fixed` only. Each is one unquantized number.
  std::optional<Weight> scale;
  std::optional<Weight> zero_point;
  Operand out;
};

/// Rotary position embedding. It rotates element i of each head with element i + rotary_dim / 2,
/// and copies the elements past `rotary_dim` unchanged.
struct Rope {
  Operand in;
  int64_t head_dim = 0;
  int64_t rotary_dim = 0;
  Region cos_sin;  ///< `rotary_dim` floats per token: the cosines, then the sines.
  Operand out;
};

/// Causal paged attention. It stores the new keys and values in the KV cache, then each token
/// attends to its own sequence. With an MLA cache, `values` is unused and the heads of `out` have
/// the latent size.
struct Attention {
  Operand queries;
  Operand keys;
  Operand values;
  Region cache;
  KvLayout layout;
  int64_t window = 0;
  float scale = 0;
  Operand out;
  /// If nonzero, each sequence has a ring buffer of this many pages, addressed by `ring_page`. The
  /// call's page tables are then unused.
  int32_t ring_pages = 0;
  float soft_cap = 0;  ///< Soft cap on the scaled scores, or 0 for none.
  /// Attention sinks: one score per query head that enters the softmax but has no value vector.
  std::optional<Weight> sinks;
  /// Allows the device to round queries and softmax weights to the type of a 16-bit KV cache.
  bool quantize_activations = false;

  int64_t first_visible(int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  /// Returns how many new tokens may be written to the KV cache before attention must run. Writing
  /// more would overwrite the first new token's sliding window in the ring buffer.
  int64_t max_slice_tokens() const {
    return ring_pages == 0 ? INT32_MAX : ring_pages * kPageTokens - (window - 1);
  }
};

/// Multiplies each head of `in` by that head's rows of the weight. MLA weight absorption uses this.
struct PerHeadMatmul {
  Operand in;
  Weight weight;
  PerHeadRows head_rows;
  Operand out;
  bool accumulate = false;

  int64_t inputs() const { return head_rows.inputs(weight.matrix.columns); }
  int64_t outputs() const { return head_rows.outputs(weight.matrix.columns); }
  int64_t heads() const { return in.width / inputs(); }
};

/// A depthwise causal convolution followed by SiLU. The weight has one row of taps per channel,
/// with the tap for the oldest input first. `conv_state` keeps the last kernel_size - 1 inputs of
/// each sequence in a ring buffer indexed by position.
struct CausalConv1d {
  Operand in;
  Weight weight;
  Region conv_state;
  Operand out;

  int64_t kernel_size() const { return weight.matrix.columns; }
  int64_t state_row(int64_t slot, int64_t position) const {
    return slot * (kernel_size() - 1) + position % (kernel_size() - 1);
  }
};

/// The gated delta rule. Queries q and keys k are L2-normalized, and the state S is zero at the
/// start of a sequence. For each token:
///
///     S *= exp(-exp(a_log) * softplus(dt + dt_bias))
///     S += k (v - S'k)' * sigmoid(beta)
///     out = S'q / sqrt(key_dim)
struct GatedDeltaNet {
  Operand queries;
  Operand keys;
  Operand values;
  Operand dt;
  Operand beta;
  Weight a_log;
  Weight dt_bias;
  DeltaNetShape heads;
  Region states;  ///< One state matrix per sequence and value head.
  Operand out;

  int64_t sequences() const { return states.word_count() / heads.floats(); }
};

/// Applies a row-wise op to every row of the call. `per_row` is sized for one row of `out`.
struct Rowwise {
  rowwise::Any per_row;
  Operand in;
  Operand other;  ///< The op's second input, if it has one.
  Operand out;

  rowwise::Any for_rows(int64_t rows) const {
    rowwise::Any all = per_row;
    std::visit(
        [&]<class RowwiseOp>(RowwiseOp& typed) {
          if constexpr (std::is_base_of_v<rowwise::RowShape, RowwiseOp>) typed.row_count *= rows;
        },
        all);
    return all;
  }
};

struct Unary {
  Operand in;
  UnaryOp function;
  Operand out;
};

/// The MoE router. It turns one score per expert into the top-k `RoutedExpert`s of each token.
/// Non-finite scores give NaN weights, but the selected experts are still distinct and valid.
struct Route {
  Operand in;
  RouterParams routing;
  Operand out;
};

/// Runs each token through the FFN of each of its routed experts. A row of `out` holds `top_k`
/// results, each as wide as `in`.
struct MoeFfn {
  struct Projection {
    StackedWeight weight;
    std::optional<StackedWeight> bias;
    // Fake quantization of the input, as in `FakeQuant`. The per-sequence scope is not allowed.
    std::optional<ActivationQuant> input_quant;
    std::optional<StackedWeight> scale;
    std::optional<StackedWeight> zero_point;

    /// Returns the op that fake-quantizes the input of the expert in `slot`, if there is one.
    std::optional<FakeQuant> fake_quant(int64_t slot, const Operand& from,
                                        const Operand& to) const {
      if (!input_quant) return std::nullopt;
      return FakeQuant{from, *input_quant, at(scale, slot), at(zero_point, slot), to};
    }
    Linear linear(int64_t slot, const Operand& from, const Operand& to, bool quantizes) const {
      return {.in = from,
              .weight = weight.at(slot),
              .bias = at(bias, slot),
              .out = to,
              .quantize_activations = quantizes};
    }

   private:
    static std::optional<Weight> at(const std::optional<StackedWeight>& stacked, int64_t slot) {
      return stacked ? std::optional(stacked->at(slot)) : std::nullopt;
    }
  };

  Operand in;
  Operand routed;
  int64_t num_experts = 0;
  Projection gate;
  /// If absent, the up projection is interleaved in the odd rows of `gate`.
  std::optional<Projection> up;
  Projection down;
  GluParams gating;
  /// One int32 per expert: the slot of its weights, or -1 to skip the expert and leave its part of
  /// `out` unchanged. The table may change between two runs of a program. If it is empty, expert i
  /// is in slot i.
  Region slots;
  Operand out;
  bool quantize_activations = false;

  int64_t top_k() const { return out.width / in.width; }
  MoeShape shape() const {
    return {num_experts,         top_k(),
            gate.weight.matrix,  up ? up->weight.matrix : Matrix{},
            down.weight.matrix,  gate.input_quant || down.input_quant || (up && up->input_quant),
            quantize_activations};
  }
};

/// Sums the results of `MoeFfn` for each token, weighted by the router weights. The result of an
/// expert on another rank counts as zeros. Those zeros are still multiplied by the router weight,
/// so a NaN weight makes the token NaN on every rank.
struct MoeCombine {
  Operand in;
  Operand routed;
  Operand out;
};

/// An epilogue (residual add or GLU gate) that is not fused into a linear op.
struct Binary {
  Epilogue epilogue = Epilogue::add;
  Operand other;
  Operand in;
  Operand out;
};

/// Copies the rows of the tokens whose logits are wanted.
struct GatherRows {
  Operand in;
  Operand out;
};

/// Copies `columns` of `in` to `out` at `first_column`, and fills the rest of `out` with zeros. If
/// `columns` is empty, `in` is not read. Both operands have the same `RowKind`.
struct CopyColumns {
  Operand in;
  Range columns;
  int64_t first_column = 0;
  Operand out;
};

/// A strided view of a batch of float matrices.
struct StridedMatrix {
  Region region;
  int64_t stride = 0;  ///< Floats from one stored row to the next.
  int64_t batch_stride = 0;
  bool transposed = false;  ///< If true, the stored rows are the matrix's columns.

  StridedMatrix transpose() const { return {region, stride, batch_stride, !transposed}; }
  int64_t index(int64_t batch_index, int64_t row, int64_t column) const {
    return batch_index * batch_stride +
           (transposed ? column * stride + row : row * stride + column);
  }
};

/// A batched matmul for training: `out` (m x n) = `left` (m x k) times `right` (k x n). The sizes
/// are independent of the forward call. No size may be zero, and `out` must not be transposed.
struct Gemm {
  StridedMatrix left;
  StridedMatrix right;
  StridedMatrix out;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool accumulate = false;
  int64_t batch = 1;
  std::optional<Weight> weight;  ///< If set, replaces `right`. It has `k` rows and is not batched.
  /// Allows the device to round both matrices to bf16 or TF32.
  bool quantize_activations = false;
};

/// Declares that nothing will read the region before writing it. In stress tests, the reference
/// device fills the region with NaN.
struct Discard {
  Region region;
};

}  // namespace op

using Op = std::variant<op::Embedding, op::Norm, op::Linear, op::FakeQuant, op::Rope, op::Attention,
                        op::PerHeadMatmul, op::CausalConv1d, op::GatedDeltaNet, op::Rowwise,
                        op::Unary, op::Route, op::MoeFfn, op::MoeCombine, op::Binary,
                        op::GatherRows, op::CopyColumns, op::Gemm, rowwise::Any, op::Discard>;

/// Returns whether the op carries its own sizes instead of taking them from the `Launch`.
inline bool has_own_sizes(const Op& operation) {
  return holds_any<op::Gemm, rowwise::Any>(operation);
}

/// The fixed device buffers from which a program reads the inputs that change between forward
/// calls.
struct CallRegions {
  Region tokens;       ///< A TokenRecord for each token.
  Region outputs;      ///< For each output, the int32 index of its token.
  Region page_tables;  ///< int32 page numbers.
  Region workspace;
};

/// The size of one forward call. An "output" is a token whose logits are wanted.
struct Launch {
  int64_t tokens = 0;
  int64_t outputs = 0;
  Range logits;  ///< The outputs for which this launch computes logits.

  int64_t count(RowKind rows) const {
    return rows == RowKind::tokens ? tokens : rows == RowKind::outputs ? outputs : logits.size();
  }
  /// Returns the row of a linear op's input that produces the first row of its output.
  int64_t first_input_row(const op::Linear& linear) const {
    return linear.out.rows == RowKind::logits ? logits.begin : 0;
  }
  bool operator==(const Launch&) const = default;
};

}  // namespace shardfit
