#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/overloaded.h"
#include "checkpoint/stored_weight.h"
#include "encoding/matrix.h"
#include "encoding/operands.h"
#include "model/spec.h"
#include "shardfit/reporter.h"

namespace shardfit {

using ParameterId = int;
using ValueId = int;

/// A delta-net's value heads count as query heads, and its key heads as KV heads.
enum class Axis {
  hidden,
  query_heads,
  kv_heads,
  head_dim,
  ffn,
  vocabulary,
  expert,
  position,
  rank,
  other  ///< That ranks have no reason to cut.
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
  bool is_spare = false;   ///< A bias that a compressor gave to a layer that has none.
  bool is_buffer = false;  ///< It never trains.
  bool trains = false;     ///< Then `matrix` is F32, and the trainer fills it.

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

/// What a layer keeps per sequence: paged keys and values, or a fixed number of floats.
struct LayerState {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;
  std::optional<RoundingRule> keys;
  std::optional<RoundingRule> values;
  int64_t latent = 0;  ///< As in `KvLayout`.
  /// Several layers attend to the same keys and values. Each of them stores those, so every device
  /// that runs one has a whole cache, and only one.
  bool is_shared = false;
  int64_t fixed_floats = 0;

  int64_t value_dim() const { return latent > 0 ? latent : head_dim; }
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
/// x; An RMS norm without a weight.
struct Normalize {
  int64_t run = 0;
  float epsilon = 0;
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
  int64_t head_dim = 0;
};
/// queries, keys, values unless the cache is latent; sinks if any
struct Attention {
  int state = 0;
  float scale = 0;
  float soft_cap = 0;
};
/// x; weight. Two of these stand for one linear layer of the checkpoint, which is never computed.
/// The first has that layer's input before `x`, for the passes that round or observe it.
struct HeadProduct {
  HeadRows form;
};
/// x; a row of taps for each column
struct Convolve {
  int state = 0;
};
/// queries, keys, values, steps, strengths; log rates, step biases
struct Delta {
  int state = 0;
  DeltaHeads heads;
};
/// x;
struct Take {
  Stripes stripes;
};
/// a, b; Follows each run of the first with one of the second.
struct Join {
  std::array<int64_t, 2> runs{};
};
/// x; a single factor
struct Scale {};
/// gates, x; There is a gate for each value, or one for each row.
struct SigmoidGate {};
/// scores; bias
struct RankExperts {
  Grouping grouping;
};
/// choices, scores; or choices; gains
struct Reweigh {
  Reweighing form;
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

using Kind =
    std::variant<Embed, Norm, Normalize, Linear, Round, Rope, Attention, HeadProduct, Convolve,
                 Delta, Take, Join, Scale, SigmoidGate, RankExperts, Reweigh, Gate, Activate, Route,
                 Experts, Mix, Add, Select, Copy, Sum, Send, Receive>;

}  // namespace step

struct Step {
  step::Kind kind;
  std::vector<ValueId> inputs;
  std::vector<ParameterId> parameters;
  ValueId output = 0;

  template <typename... Kinds>
  bool is() const {
    return holds_any<Kinds...>(kind);
  }
  /// Whether its first parameter and input are those of one of the checkpoint's linear layers.
  bool is_layer() const {
    return is<step::Linear>() || (is<step::HeadProduct>() && inputs.size() == 2);
  }
  std::optional<int> state() const {
    return std::visit(
        [](const auto& some) -> std::optional<int> {
          if constexpr (requires { some.state; }) return some.state;
          return std::nullopt;
        },
        kind);
  }
};

/// What is placed whole: a table, a block, the final norm or the head. A block with experts is two:
/// all that comes before them, then those with the rest. The weights of that rest are small, and
/// lie wherever the experts run.
struct Unit {
  std::string module;
  std::vector<Step> steps;
  /// Of a block with experts: its children that have weights, apart from those.
  std::vector<std::string> children;
  bool feeds_blocks = false;  ///< It comes before the first, and is no table.

  ValueId output() const { return steps.back().output; }
  bool is_table() const { return starts_with<step::Embed>(); }
  bool is_experts() const { return starts_with<step::Experts>(); }
  template <typename Kind>
  bool starts_with() const {
    return !steps.empty() && steps.front().is<Kind>();
  }
};

/// A part of a checkpoint that is not run, such as a vision tower.
struct IdleModule {
  std::string name;
  uint64_t bytes = 0;
  bool is_skipped = false;  ///< By transformers too, so a device map must not name it.
};

/// A model as data. Planning and running are passes over it.
struct Description {
  Spec spec;
  std::vector<Parameter> parameters;
  std::vector<Value> values;
  std::vector<LayerState> states;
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
