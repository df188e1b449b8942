#pragma once

#include <cstdint>
#include <limits>

#include "base/numeric.h"

// What the model's steps and the devices' operations must agree on, though neither sees the other.

namespace shardfit {

/// What a value has one row of floats for.
enum class Rows {
  tokens,   ///< Each token of a forward call.
  outputs,  ///< Each token whose logits are wanted.
  logits,   ///< Each of a window of those outputs: logits are too wide to hold for all at once.
};

/// What a linear step does with its product and a second input, once fused.
enum class Epilogue {
  none,
  add,        ///< input + product
  silu_gate,  ///< silu(input) * product
  gelu_gate,  ///< gelu(input) * product
};

/// A function of each value alone. GELU is everywhere the approximation by tanh.
struct Activation {
  enum class Kind { gelu, soft_cap, scale };

  Kind kind = Kind::gelu;
  float factor = 0;  ///< A soft cap gives factor * tanh(x / factor), and a scale factor * x.
};

/// An RMS norm, unless it is centred.
struct NormForm {
  float epsilon = 0;
  bool one_plus = false;  ///< It multiplies by 1 + the weight.
  bool centred = false;   ///< The mean is taken off first: a layer norm.
};

/// A softmax over the experts' scores, of which the largest are chosen; of equals, the first.
struct Routing {
  int64_t chosen = 1;
  bool renormalized = true;  ///< The chosen weights sum to 1.
  /// The experts at hand, which are then numbered from 0. A choice of another is `kElsewhere`.
  Range held{0, INT32_MAX};
};

/// Experts compete by the sigmoid of their score plus a bias, within the groups whose best two come
/// to the most.
struct Grouping {
  static constexpr int64_t kMostGroups = 64;

  int64_t groups = 1;
  int64_t kept = 1;
};

/// Gives chosen experts other weights: the sigmoids of their scores, or their old ones times a gain
/// for each expert.
struct Reweighing {
  bool renormalized = false;
  float scale = 1;
  Range held{0, INT32_MAX};  ///< As in `Routing`, which must then hold all.
};

/// One of a token's experts, as two floats of a value. Routing gives them best first.
struct Choice {
  /// Another rank has the expert. `Experts` and `Mix` pass over such a choice.
  static constexpr float kElsewhere = -1;

  float expert = 0;
  float weight = 0;
};

/// Inside an expert: g * sigmoid(slope * g + cubic * g^3) * (u + shift), where g is the gate's
/// output, at most `limit`, and u is the other's, within that of zero. The defaults give SiLU.
struct Gating {
  float limit = std::numeric_limits<float>::infinity();
  float slope = 1;
  float shift = 0;
  float cubic = 0;
};

/// GELU by tanh. The slope is twice the root of 2 / pi.
constexpr Gating kGeluGating{.slope = 1.59576912F, .cubic = 1.59576912F * 0.044715F};

/// The same columns of each run of `period` values.
struct Stripes {
  int64_t period = 0;
  Range columns;
  bool unzipped = false;  ///< The even ones are taken first, then the odd ones.
};

/// The rows of a weight that each head multiplies by. With no period, all heads use the same.
struct HeadRows {
  int64_t period = 0;
  Range rows;
  bool transposed = false;  ///< The product sums over those rows, and not over the columns.

  constexpr Range of(int64_t head) const { return rows.shifted(head * period); }
  constexpr int64_t inputs(int64_t columns) const { return transposed ? rows.size() : columns; }
  constexpr int64_t outputs(int64_t columns) const { return transposed ? columns : rows.size(); }
};

/// The heads of a gated delta-net. Each value head keeps a matrix of `key_dim` by `value_dim`
/// floats for each sequence, and neighbouring ones share a key head.
struct DeltaHeads {
  static constexpr int64_t kLargestKey = 256;
  static constexpr int64_t kMostTaps = 8;   ///< Of the convolution before it.
  static constexpr float kEpsilon = 1e-6F;  ///< Beside the squared length of a query or key.

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  constexpr int64_t key_head_of(int64_t head) const { return head / (value_heads / key_heads); }
  constexpr int64_t head_floats() const { return key_dim * value_dim; }
  constexpr int64_t floats() const { return value_heads * head_floats(); }
};

/// How a checkpoint's config rounds the input of a linear layer. A value x becomes (q - z) * s,
/// where q is the code nearest to x / s + z.
struct InputRounding {
  enum class Codes { e4m3, int8 };
  /// The values that share s and z, and from whose extremes both are found.
  enum class Scope {
    group,     ///< Of a token's values. The last may be ragged.
    token,     ///< All of one token's.
    sequence,  ///< All that one sequence has in the call: upstream's dynamic "tensor".
    fixed,     ///< All there are, with s and z from the checkpoint: upstream's static "tensor".
  };

  Codes codes = Codes::e4m3;
  Scope scope = Scope::token;
  int64_t group = 0;
  bool symmetric = true;      ///< A z that is found is zero.
  bool power_of_two = false;  ///< An s that is found is rounded up to one (ue8m0).

  bool operator==(const InputRounding&) const = default;
};

/// One token of a forward call, as a device holds it.
struct TokenRecord {
  int32_t id = 0;
  int32_t position = 0;
  int32_t page_table = 0;  ///< Where its sequence's page numbers start, among all of the call's.
  int32_t sequence = 0;
};

}  // namespace shardfit
