#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/stored_weight.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"
#include "model/spec.h"
#include "shardfit/reporter.h"

namespace shardfit {

using ParameterId = int;
using ValueId = int;

enum class Axis {
  hidden,
  query_heads,
  kv_heads,
  head_dim,
  ffn,
  vocabulary,
  expert,
  position,
  rank
};

struct Dimension {
  Axis axis = Axis::hidden;
  int64_t size = 0;
};

/// How a config wants some activations rounded. It is obeyed only after `add_rounding`.
struct RoundingRule {
  ActivationFormat format;
  std::vector<ParameterId> parameters;  ///< Those of `step::Round`.
};

/// The part of a parameter that one rank holds. No range is empty.
struct Excerpt {
  Matrix whole;  ///< As it would lie in memory.
  Range rows;
  Range columns;
  Range experts;

  bool operator==(const Excerpt&) const = default;
};

/// Tied weights are one parameter. So is the same weight of all the experts of a layer, and then
/// `dimensions` and `matrix` are those of each.
struct Parameter {
  std::string name;  ///< As transformers calls it: "model.layers.0.mlp.up_proj.weight".
  std::vector<Dimension> dimensions;  ///< Of the whole.
  Matrix matrix;                      ///< As it lies in memory.
  /// Of the whole: one, or one for each expert. They are stored alike.
  std::shared_ptr<const std::vector<StoredWeight>> sources;
  std::optional<Scheme> scheme;       ///< That quantizes it while it is loaded.
  std::optional<RoundingRule> input;  ///< Of the product that it is the weight of.
  bool stays_exact = false;           ///< No scheme applies to it, though it is a matrix.
  /// Other modules that stand for its own in a tensor-parallel plan, with `*` for any expert.
  std::vector<std::string> aliases;
  std::optional<Excerpt> excerpt;
  bool is_spare = false;  ///< A bias that a compressor gave to a layer that has none.
  bool trains = false;    ///< Then `matrix` is F32, and the trainer fills it.

  Excerpt part() const {
    return excerpt.value_or(
        Excerpt{matrix, {0, matrix.rows}, {0, matrix.columns}, {0, std::ssize(*sources)}});
  }
  int64_t count() const { return excerpt ? excerpt->experts.size() : std::ssize(*sources); }
  const StoredWeight& source(int64_t expert = 0) const {
    return (*sources)[(excerpt ? excerpt->experts.begin : 0) + expert];
  }
  uint64_t bytes() const { return count() * matrix.bytes(); }
  int64_t elements() const { return count() * matrix.rows * matrix.columns; }
  bool is_of_adapter() const {
    return std::ranges::count(dimensions, Axis::rank, &Dimension::axis) > 0;
  }
  bool is_vector() const { return dimensions.size() == 1; }
  /// Whether a device can read each plane straight from the checkpoint, in one piece.
  bool is_direct() const {
    return !scheme && source().is_direct() &&
           (is_vector() || !excerpt || excerpt->whole.columns == matrix.columns);
  }
};

/// Floats that one step assigns. Only the planner lets two values share memory.
struct Value {
  std::string name;  ///< The module that gives it: "model.layers.0.mlp.up_proj".
  Rows rows = Rows::tokens;
  int64_t width = 0;
};

/// What a layer keeps per sequence: paged keys and values.
struct KvState {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;
  std::optional<RoundingRule> keys;
  std::optional<RoundingRule> values;
};

/// The closed set of steps. The comments give `inputs; parameters`.
namespace step {

/// ; table
struct Embed {
  bool by_position = false;
  float scale = 1;
  Range held{0, INT32_MAX};  ///< The entries that the table has. Others give zeros.
};
/// x; weight, bias if any. It is over each run of as many values as the weight has.
struct Norm {
  NormForm form;
};
/// x, the epilogue's input if any; weight, bias if any
struct Linear {
  Epilogue epilogue = Epilogue::none;
};
/// x; a fixed scale and zero point, if it has them
struct Round {
  InputRounding rounding;
};
/// x;
struct Rope {
  int rotary = 0;  ///< Of the spec's.
};
/// queries, keys, values; sinks if any
struct Attention {
  int state = 0;
  float scale = 0;
  float soft_cap = 0;
};
/// gate, x;
struct Gate {
  Epilogue function = Epilogue::silu_gate;
};
/// x;
struct Activate {
  Activation activation;
};
/// scores; Gives each token's `Choice`s.
struct Route {
  Routing routing;
};
/// x, choices; all that its projections use. Gives a run as wide as x for each choice.
struct Experts {
  struct Projection {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    bool rounds = false;  ///< Its input, by the weight's rule.
  };

  /// Gate, up and down; or two, where the rows of gate and up alternate in the first.
  std::vector<Projection> projections;
  Gating gating;
};
/// what the experts gave, choices;
struct Mix {};
/// a, b;
struct Add {};
/// x; Keeps the rows of the tokens whose logits are wanted.
struct Select {};
/// x, unless it takes no columns; Puts them at `first_column` of an output that is otherwise zeros.
struct Copy {
  Range columns;
  int64_t first_column = 0;
};
/// x; Adds it over the ranks of a pipeline stage.
struct Sum {};
/// x; Its output has no width.
struct Send {
  int to = 0;
};
/// ;
struct Receive {
  int from = 0;
};

using Kind = std::variant<Embed, Norm, Linear, Round, Rope, Attention, Gate, Activate, Route,
                          Experts, Mix, Add, Select, Copy, Sum, Send, Receive>;

}  // namespace step

struct Step {
  step::Kind kind;
  std::vector<ValueId> inputs;
  std::vector<ParameterId> parameters;
  ValueId output = 0;
};

/// What is placed whole: a table, a block, the final norm or the head. A block with experts is two:
/// all else that it has, then those. A unit reads values only of the unit before it.
struct Unit {
  std::string module;
  std::vector<Step> steps;
  /// Of a block with experts: its children that have weights, apart from those.
  std::vector<std::string> children;

  ValueId output() const { return steps.back().output; }
  bool is_table() const { return starts_with<step::Embed>(); }
  bool is_experts() const { return starts_with<step::Experts>(); }
  template <typename Kind>
  bool starts_with() const {
    return !steps.empty() && std::holds_alternative<Kind>(steps.front().kind);
  }
};

/// A part of a checkpoint that is not run, such as a vision tower.
struct IdleModule {
  std::string name;
  uint64_t bytes = 0;
};

/// A model as data. Planning and running are passes over it.
struct Description {
  Spec spec;
  std::vector<Parameter> parameters;
  std::vector<Value> values;
  std::vector<KvState> states;
  /// The embedding, the blocks, the final norm, the head. A pipeline stage keeps the ends that it
  /// lacks as units without a module.
  std::vector<Unit> units;
  std::vector<IdleModule> idle_modules;
  std::shared_ptr<const File> adapter;  ///< Its tensors count as the shard after the last.
  bool is_sketch = false;               ///< It has the right bytes, but can be neither run nor cut.

  static constexpr int kEmbedding = 0;
  int final_norm() const { return head() - 1; }
  int head() const { return static_cast<int>(units.size()) - 1; }
  bool trains_in_full() const { return !parameters.empty() && parameters.front().trains; }
  bool tied() const {
    return units.front().is_table() &&
           std::ranges::count(units.back().steps, units.front().steps.front().parameters,
                              &Step::parameters) > 0;
  }
};

/// Matches a spec with a checkpoint. A tensor that is missing, misshapen or unused is an error.
Description describe(const Spec& spec, const Checkpoint& checkpoint, const Reporter& reporter);

/// Folds additions and gates into the linear step before them. The values named in `kept` survive.
void fuse(Description& description, const std::vector<std::string>& kept = {});

}  // namespace shardfit
