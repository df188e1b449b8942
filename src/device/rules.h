#pragma once

#include <variant>

#include "device/region.h"
#include "encoding/operands.h"
#include "encoding/training_shapes.h"

/// The small steps that need no kernel of their own, and what training needs beside products. Each
/// rule is `rows()` pieces of work that share nothing, of about `width()` floats each. Regions hold
/// floats unless they are said to hold indices, which are int32. `step_formulas.h` and
/// `rule_formulas.h` have the arithmetic, for every device.
namespace shardfit::rule {

/// Of rules that treat an array as runs of `kRuleRun` floats.
struct Flat {
  int64_t count = 0;

  constexpr int64_t rows() const { return ceil_div(count, kRuleRun); }
  constexpr int64_t width() const { return count < kRuleRun ? count : kRuleRun; }
  constexpr Range run(int64_t row) const {
    return Range{row, row + 1}.scaled(kRuleRun).within({0, count});
  }
};

struct Rowed {
  int64_t row_count = 0;
  int64_t row_width = 0;

  constexpr int64_t rows() const { return row_count; }
  constexpr int64_t width() const { return row_width; }
};

struct Fill : Flat {
  Region out;
  float value = 0;
};

/// A vector that is not quantized, as floats, plus `offset`.
struct Widen : Flat {
  Weight in;
  float offset = 0;
  Region out;
};

/// Row i of `out` becomes row `indices[i]` of `in`.
struct Gather : Rowed {
  Region in;
  Region indices;
  Region out;
};

/// Adds `scale` times row i of `in` to row `indices[i]` of `out`, unless that is negative. An index
/// may repeat, so the work is divided by columns.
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

/// A row is one run on each side.
struct MoveStripes : Rowed {
  Region in;
  Stripes from;
  Region out;
  Stripes to;
  bool adds = false;
};

/// An RMS norm without a weight.
struct Normalize : Rowed {
  Region in;
  float epsilon = 0;
  Region out;
};

/// Multiplies by a weight of one number.
struct Scale : Rowed {
  Region in;
  Weight factor;
  Region out;
};

/// Multiplies by the sigmoids of `gates`, of which a row has one for each value, or one for all.
struct SigmoidGate : Rowed {
  Region gates;
  bool has_one_gate = false;
  Region in;
  Region out;
};

/// From a token's scores to what its experts compete with. Those of other groups get the lowest.
struct RankExperts : Rowed {
  Region scores;
  Weight bias;
  Grouping grouping;
  Region out;
};

/// A row is one token's choices. One of `scores` and `gains` is empty.
struct Reweigh : Rowed {
  static constexpr float kLeastTotal = 1e-20F;

  Region choices;
  int64_t experts = 0;
  Region scores;
  Weight gains;
  Reweighing form;
  Region out;
};

/// A row is one run of the norm.
struct NormGradient : Rowed {
  Region in;
  Region gains;
  NormForm form;
  Region out_gradient;
  Region in_gradient;  ///< May be empty.
  bool adds = false;
  Region gain_terms;  ///< If not empty, gets rows that add up to the gradient of the gains.
};

/// Of either gate of an MLP, or that of an expert. Gates and ups, and their gradients, lie `step`
/// floats apart. A gradient may lie on its value.
struct GateGradient : Flat {
  Region gates;
  Region ups;
  int64_t step = 1;
  Epilogue function = Epilogue::silu_gate;
  Gating gating;
  Region out_gradient;  ///< It is left holding the gate's output.
  Region gate_gradients;
  Region up_gradients;
};

/// Of GELU or a soft cap.
struct ActivationGradient : Flat {
  Region in;
  Activation activation;
  Region out_gradient;
  Region in_gradient;
};

/// A row is one query of one head, and has a column for each key. `products` of queries and keys
/// become the attention weights, and `gradients` of those weights become those of the products.
struct ScoreGradient : Rowed {
  Region products;
  Region gradients;
  int64_t queries = 0;    ///< The rows of one head.
  int64_t first_key = 0;  ///< The column of the first query's own token.
  int64_t window = 0;
  float scale = 0;
  float soft_cap = 0;
  // Where there are sinks: those of the heads at hand, and rows of `heads` floats that add up to
  // their gradients. In both, these heads lie `head_step` apart.
  Region sinks;
  Region sink_terms;
  int64_t head_step = 1;
  int64_t heads = 0;
};

/// A row is one choice of one token.
struct MixGradient : Rowed {
  Region in;
  Region choices;
  int64_t chosen = 1;
  Region out_gradient;
  Region in_gradient;
  Region choice_gradients;  ///< Only their weights mean anything.
};

struct RouteGradient : Rowed {
  Region scores;
  Region choices;
  Routing routing;
  Region choice_gradients;
  Region score_gradients;
};

/// A row has a column for each expert.
struct ReweighGradient : Rowed {
  Reweigh forward;
  Region out_gradient;
  Region choice_gradients;  ///< With gains.
  /// The gradients of the scores, or rows that add up to that of the gains. May be empty.
  Region terms;
};

/// Gives each row's loss, and turns its logits into `scale` times their gradient. That is the
/// cross-entropy with an index of `targets`, or else the KL divergence from `teacher`'s logits.
struct Loss : Rowed {
  Region logits;
  Region targets;
  Region teacher;
  float scale = 1;
  Region losses;
};

/// Gives the sum of squares of each run. First it clears the gradients where `mask` is zero, unless
/// that is empty.
struct SquareSums : Flat {
  Region gradients;
  Region mask;
  Region sums;
};

/// One update of AdamW, after which the gradients are zero.
struct Adam : Flat {
  static constexpr double kMeanDecay = 0.9;
  static constexpr double kSquareDecay = 0.999;
  static constexpr float kEpsilon = 1e-8F;

  Region weights;
  Region gradients;
  Region means;
  Region squares;
  float clipping = 1;    ///< Multiplies the gradients.
  float kept = 1;        ///< Of each weight, after decay.
  float step_size = 0;   ///< The learning rate, over the bias of the means.
  float root_scale = 1;  ///< One over the root of the bias of the squares.
};

using Any = std::variant<Fill, Widen, Gather, Scatter, MoveStripes, Normalize, Scale, SigmoidGate,
                         RankExperts, Reweigh, NormGradient, GateGradient, ActivationGradient,
                         ScoreGradient, MixGradient, RouteGradient, ReweighGradient, Loss,
                         SquareSums, Adam>;

inline int64_t rows_of(const Any& any) {
  return std::visit([](const auto& chosen) { return chosen.rows(); }, any);
}

}  // namespace shardfit::rule
