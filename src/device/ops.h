#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "base/numeric.h"
#include "base/overloaded.h"
#include "device/region.h"
#include "device/rules.h"
#include "encoding/expert_shape.h"
#include "encoding/kv_layout.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"

namespace shardfit {

/// Weights of one shape, in evenly spaced slots.
struct Stack {
  Region region;  ///< From the first one's start to the last one's end.
  Matrix matrix;
  uint64_t stride = 0;

  Weight at(int64_t slot) const { return {region.part(slot * stride, matrix.bytes()), matrix}; }
};

/// Rows of floats, one after another.
struct Operand {
  Region region;
  Rows rows = Rows::tokens;
  int64_t width = 0;
};

/// What a device runs: the model's steps, bound to memory. An output overlaps no input.
namespace op {

struct Embed {
  Weight table;
  bool gathered = false;  ///< The table holds just the call's rows, in the order of its tokens.
  Operand out;
  bool by_position = false;  ///< Rather than by id.
  float scale = 1;
  /// The entries that the table has, from its first row on. Any other gives zeros, and its row of a
  /// gathered table is not read.
  Range held{0, INT32_MAX};
};

/// A norm over each run of as many values as the weight has.
struct Norm {
  Operand in;
  Weight weight;
  NormForm form;
  Operand out;
  std::optional<Weight> bias;
};

/// Writes as many columns of `out` as the weight has rows, so that a weight may come in pieces.
struct Linear {
  Operand in;
  Weight weight;
  std::optional<Weight> bias;
  int64_t first_column = 0;
  Epilogue epilogue = Epilogue::none;
  Operand other;  ///< The epilogue's input, shaped like `out`.
  Operand out;
  bool may_round = false;  ///< The input may be rounded to 8 or 16 bits, where that is faster.
};

/// Rounds activations and leaves them as floats. What is not finite stays so.
struct Round {
  Operand in;
  InputRounding rounding;
  // For the fixed scope, one number each, in an encoding that is not quantized.
  std::optional<Weight> scale;
  std::optional<Weight> zero_point;
  Operand out;
};

/// Rotates element i of each head with element i + rotated / 2, and copies those past `rotated`.
struct Rope {
  Operand in;
  int64_t head_dim = 0;
  int64_t rotated = 0;
  Region angles;  ///< For each token, `rotated` floats: cosines, then sines.
  Operand out;
};

/// Stores the keys and values, then attends to each token's own sequence up to its position.
/// A latent cache takes no values, and the heads of `out` are as long as its own.
struct Attention {
  Operand queries;
  Operand keys;
  Operand values;
  Region cache;
  KvLayout layout;
  int64_t window = 0;
  float scale = 0;
  Operand out;
  int32_t ring_pages = 0;  ///< If not 0, pages are found by `ring_page`, not in the call's tables.
  float soft_cap = 0;      ///< Of the scaled scores, if not 0.
  /// A score for each query head that joins its softmax, and has no value.
  std::optional<Weight> sinks;

  int64_t first_visible(int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  /// How many of the call's tokens may be stored before the first of them has attended. More would
  /// overwrite its window.
  int64_t tokens_at_once() const {
    return ring_pages == 0 ? INT32_MAX : ring_pages * kPageTokens - (window - 1);
  }
};

/// Multiplies each head of `in` by its own rows of a weight.
struct HeadProduct {
  Operand in;
  Weight weight;
  HeadRows form;
  Operand out;
  bool adds = false;

  int64_t inputs() const { return form.inputs(weight.matrix.columns); }
  int64_t outputs() const { return form.outputs(weight.matrix.columns); }
  int64_t heads() const { return in.width / inputs(); }
};

/// SiLU of a weighted sum of each column's last values, oldest first. The weight has a row of taps
/// for each column. Each sequence has a ring of one row fewer than that in `history`, in which a
/// position has the row of its remainder.
struct Convolve {
  Operand in;
  Weight weight;
  Region history;
  Operand out;

  int64_t taps() const { return weight.matrix.columns; }
  int64_t history_row(int64_t sequence, int64_t position) const {
    return sequence * (taps() - 1) + position % (taps() - 1);
  }
};

/// The gated delta rule. With q and k scaled to unit length, and S zero at a sequence's start:
///
///     S *= exp(-exp(log_rate) * softplus(step + step_bias))
///     S += k (v - S'k)' * sigmoid(strength)
///     out = S'q / sqrt(key_dim)
struct Delta {
  Operand queries;
  Operand keys;
  Operand values;
  Operand steps;
  Operand strengths;
  Weight log_rates;
  Weight step_biases;
  DeltaHeads heads;
  Region states;  ///< For each sequence and value head.
  Operand out;

  int64_t sequences() const { return states.word_count() / heads.floats(); }
};

/// A rule that has the size of one row of `out`, done for each row of the call.
struct EachRow {
  rule::Any for_one;
  Operand in;
  Operand other;  ///< What else it reads, if anything.
  Operand out;

  rule::Any for_all(int64_t rows) const {
    rule::Any all = for_one;
    std::visit(
        [&]<class Rule>(Rule& chosen) {
          if constexpr (std::is_base_of_v<rule::Rowed, Rule>) chosen.row_count *= rows;
        },
        all);
    return all;
  }
};

struct Activate {
  Operand in;
  Activation activation;
  Operand out;
};

/// From a score for each expert to `Choice`s. Scores that are not finite give weights of NaN, but
/// still different experts that exist.
struct Route {
  Operand in;
  Routing routing;
  Operand out;
};

/// Runs each token through its experts. `out` has a run as wide as `in` for each of its choices.
struct Experts {
  struct Projection {
    Stack weight;
    std::optional<Stack> bias;
    // Of its input, as in `Round`, but never of the scope of a sequence.
    std::optional<InputRounding> rounding;
    std::optional<Stack> scale;
    std::optional<Stack> zero_point;
  };

  Operand in;
  Operand choices;
  int64_t experts = 0;
  Projection gate;
  std::optional<Projection> up;  ///< Without it, its rows are the odd ones of `gate`.
  Projection down;
  Gating gating;
  /// An int32 for each expert: its slot, or -1 if its runs of `out` are to stay as they are. It may
  /// change between two runs of a program. If it is empty, each expert has the slot of its number.
  Region slots;
  Operand out;
  bool may_round = false;

  int64_t chosen() const { return out.width / in.width; }
  ExpertShape shape() const {
    return {experts,
            chosen(),
            gate.weight.matrix,
            up ? up->weight.matrix : Matrix{},
            down.weight.matrix,
            gate.rounding || down.rounding || (up && up->rounding),
            may_round};
  }
};

/// Sums what `Experts` gave for each token, by the weights of its choices. One that is elsewhere
/// counts as a run of zeros, so a weight of NaN spoils the token on every rank.
struct Mix {
  Operand in;
  Operand choices;
  Operand out;
};

/// An epilogue on its own.
struct Combine {
  Epilogue epilogue = Epilogue::add;
  Operand other;
  Operand in;
  Operand out;
};

struct Select {
  Operand in;
  Operand out;
};

/// Puts some columns of `in` at `first_column` of `out`, and zeros in the rest. Without any
/// columns, `in` is not read. Both have the same kind of rows.
struct Copy {
  Operand in;
  Range columns;
  int64_t first_column = 0;
  Operand out;
};

/// A batch of matrices of floats.
struct Strided {
  Region region;
  int64_t stride = 0;  ///< From one stored row to the next.
  int64_t batch_stride = 0;
  bool transposed = false;  ///< Its columns are the stored rows.

  Strided turned() const { return {region, stride, batch_stride, !transposed}; }
  int64_t index(int64_t item, int64_t row, int64_t column) const {
    return item * batch_stride + (transposed ? column * stride + row : row * stride + column);
  }
};

/// For training: `out` gets `left` times `right`. Like a rule, it has sizes of its own, whatever
/// the call's. None is zero, and `out` is not transposed.
struct Multiply {
  Strided left;
  Strided right;
  Strided out;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool adds = false;
  int64_t batch = 1;
  std::optional<Weight> weight;  ///< In place of `right`: `depth` rows, and no batch.
  bool may_round = false;
};

/// Says that nothing will read the region before writing it. A device under test poisons it.
struct Discard {
  Region region;
};

}  // namespace op

using Op = std::variant<op::Embed, op::Norm, op::Linear, op::Round, op::Rope, op::Attention,
                        op::HeadProduct, op::Convolve, op::Delta, op::EachRow, op::Activate,
                        op::Route, op::Experts, op::Mix, op::Combine, op::Select, op::Copy,
                        op::Multiply, rule::Any, op::Discard>;

inline bool has_own_sizes(const Op& operation) {
  return holds_any<op::Multiply, rule::Any>(operation);
}

/// The fixed places from which a program takes what changes between calls.
struct CallRegions {
  Region tokens;       ///< A TokenRecord for each token.
  Region outputs;      ///< For each output, the int32 index of its token.
  Region page_tables;  ///< int32 page numbers.
  Region workspace;
};

/// The size of one call.
struct Launch {
  int64_t tokens = 0;
  int64_t outputs = 0;
  Range logits;  ///< The outputs whose logits are computed.

  int64_t count(Rows rows) const {
    return rows == Rows::tokens ? tokens : rows == Rows::outputs ? outputs : logits.size();
  }
  /// The row of a linear operation's input that gives the first row of its output.
  int64_t first_input_row(const op::Linear& linear) const {
    return linear.out.rows == Rows::logits ? logits.begin : 0;
  }
};

}  // namespace shardfit
