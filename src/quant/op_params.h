// Parameters shared by the nodes of the model graph and the ops of the devices. They live here
// because neither of those modules can include the other.

#pragma once

#include <cstdint>
#include <limits>

#include "base/numeric.h"

namespace shardfit {

/// What the rows of an activation stand for.
enum class RowKind {
  tokens,   ///< One row for each token of a forward call.
  outputs,  ///< One row for each token whose logits are wanted.
  logits,   ///< A subrange of `outputs`, since all their logits at once would be too large.
};

/// An elementwise op fused into a linear layer. It combines the matmul result with a second input.
enum class Epilogue {
  none,
  add,        ///< input + matmul
  silu_gate,  ///< silu(input) * matmul (SwiGLU)
  gelu_gate,  ///< gelu(input) * matmul (GeGLU)
};

/// An elementwise function. `gelu` is the tanh approximation; `rowwise::ExactGelu` uses erf.
struct UnaryOp {
  enum class Kind { gelu, soft_cap, scale };

  Kind kind = Kind::gelu;
  float factor = 0;  ///< `soft_cap` gives factor * tanh(x / factor), and `scale` gives factor * x.
};

struct NormParams {
  float epsilon = 0;
  bool unit_offset = false;    ///< Multiplies by (1 + weight), as Gemma does.
  bool is_layer_norm = false;  ///< Subtracts the mean first.
};

/// The MoE router: a softmax over the experts' scores, then top-k. Ties go to the lower index.
struct RouterParams {
  int64_t top_k = 1;
  bool renormalized = true;  ///< The top-k weights are scaled to sum to 1.
  /// The experts on this rank. The router numbers them from 0, and reports any other expert as
  /// `RoutedExpert::kRemote`.
  Range local_experts{0, INT32_MAX};
};

/// Grouped top-k routing, as in DeepSeek-V3. Experts are ranked by sigmoid(score) + bias. A group's
/// score is the sum of its best two experts. Experts are chosen only from the best `top_k_groups`
/// groups.
struct ExpertGroups {
  static constexpr int64_t kMaxGroups = 64;

  int64_t groups = 1;
  int64_t top_k_groups = 1;
};

/// Replaces the router's top-k weights. The new weight is either the sigmoid of the expert's score,
/// or the old weight times a per-expert gain.
struct RouterWeightParams {
  bool renormalized = false;
  float scale = 1;
  /// The experts on this rank. If this is set, `RouterParams::local_experts` must cover all
  /// experts.
  Range local_experts{0, INT32_MAX};
};

/// One of a token's top-k experts, stored as two floats of an activation. The router lists them
/// best first.
struct RoutedExpert {
  /// Marks an expert on another rank. `MoeFfn` skips it, and `MoeCombine` counts its result as
  /// zeros.
  static constexpr float kRemote = -1;

  float expert = 0;
  float weight = 0;
};

/// The gated activation inside an expert: g * sigmoid(slope * g + cubic * g^3) * (u + shift). Here
/// g is the gate projection, clamped to at most `limit`, and u is the up projection, clamped to
/// [-limit, limit]. The defaults give SwiGLU.
struct GluParams {
  float limit = std::numeric_limits<float>::infinity();
  float slope = 1;
  float shift = 0;
  float cubic = 0;
};

/// GeGLU with the tanh approximation. The slope is 2 * sqrt(2 / pi).
constexpr GluParams kGeluGlu{.slope = 1.59576912F, .cubic = 1.59576912F * 0.044715F};

/// Selects the same `columns` from every run of `period` values.
struct StridedSlice {
  int64_t period = 0;
  Range columns;
  bool deinterleaved = false;  ///< The even columns come first, then the odd ones.
};

/// The rows of a weight that each head uses in a per-head matmul (MLA weight absorption). Head h
/// uses `rows` shifted by h * `period`. With a period of 0, all heads use the same rows.
struct PerHeadRows {
  int64_t period = 0;
  Range rows;
  bool transposed = false;  ///< The matmul reduces over those rows instead of the columns.

  constexpr Range of(int64_t head) const { return rows.shifted(head * period); }
  constexpr int64_t inputs(int64_t columns) const { return transposed ? rows.size() : columns; }
  constexpr int64_t outputs(int64_t columns) const { return transposed ? columns : rows.size(); }
};

/// The head sizes of a Gated DeltaNet layer. For each sequence, each value head keeps a recurrent
/// state of `key_dim` by `value_dim` floats. Neighbouring value heads share a key head.
struct DeltaNetShape {
  static constexpr int64_t kMaxKeyDim = 256;
  static constexpr int64_t kMaxConvTaps = 8;  ///< Limit on the kernel size of the causal conv1d.
  static constexpr float kEpsilon = 1e-6F;    ///< Added to the squared L2 norm of a query or key.

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  constexpr int64_t key_head_of(int64_t head) const { return head / (value_heads / key_heads); }
  constexpr int64_t head_floats() const { return key_dim * value_dim; }
  constexpr int64_t floats() const { return value_heads * head_floats(); }
};

/// How a checkpoint's config quantizes the input of a linear layer. A value x becomes (q - z) * s,
/// where s is the scale, z the zero point, and q the code nearest to x / s + z.
struct ActivationQuant {
  enum class Codes { e4m3, int8 };
  /// Which values share s and z. Every scope except `fixed` is dynamic: it computes s and z from
  /// the minimum and maximum of those values.
  enum class Scope {
    group,     ///< A group of one token's values. The last group may be partial.
    token,     ///< All values of one token.
    sequence,  ///< One sequence's values in the call (compressed-tensors' dynamic "tensor").
    /// All values, with s and z from the checkpoint: compressed-tensors' static "tensor".
    fixed,
  };

  Codes codes = Codes::e4m3;
  Scope scope = Scope::token;
  int64_t group = 0;
  bool symmetric = true;      ///< If true, a dynamic z is always 0.
  bool power_of_two = false;  ///< A dynamic s is rounded up to a power of two (ue8m0).

  bool operator==(const ActivationQuant&) const = default;
};

/// One token of a forward call, as stored in device memory.
struct TokenRecord {
  int32_t id = 0;
  int32_t position = 0;
  int32_t page_table = 0;  ///< Start of its sequence's page table within the call's page tables.
  int32_t sequence = 0;
};

}  // namespace shardfit
