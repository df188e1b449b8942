#pragma once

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

enum class Axis { hidden, query_heads, kv_heads, head_dim, ffn, vocabulary };

struct Dimension {
  Axis axis = Axis::hidden;
  int64_t size = 0;
};

/// How a config wants some activations rounded. It is obeyed only after `add_rounding`.
struct RoundingRule {
  ActivationFormat format;
  std::vector<ParameterId> parameters;  ///< Those of `step::Round`.
};

/// Tied weights are one parameter.
struct Parameter {
  std::string name;  ///< As transformers calls it: "model.layers.0.mlp.up_proj.weight".
  std::vector<Dimension> dimensions;
  Matrix matrix;  ///< As it lies in memory.
  StoredWeight source;
  std::optional<Scheme> scheme;       ///< That quantizes it while it is loaded.
  std::optional<RoundingRule> input;  ///< Of the linear step that it is the weight of.

  /// Whether a device can read it straight from the checkpoint.
  bool is_direct() const { return !scheme && source.is_direct(); }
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
struct Embed {};
/// x; weight. An RMS norm over each run of as many values as the weight has.
struct Norm {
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
struct Rope {};
/// queries, keys, values;
struct Attention {
  int state = 0;
  float scale = 0;
};
/// gate, x;
struct SiluGate {};
/// a, b;
struct Add {};
/// x; Keeps the rows of the tokens whose logits are wanted.
struct Select {};

using Kind = std::variant<Embed, Norm, Linear, Round, Rope, Attention, SiluGate, Add, Select>;

}  // namespace step

struct Step {
  step::Kind kind;
  std::vector<ValueId> inputs;
  std::vector<ParameterId> parameters;
  ValueId output = 0;
};

/// What is placed whole: the embedding, a block, the final norm or the head. It reads one value of
/// the unit before it, the output of that unit's last step.
struct Unit {
  std::string module;
  std::vector<Step> steps;

  ValueId output() const { return steps.back().output; }
};

/// A model as data. Planning and running are passes over it.
struct Description {
  Spec spec;
  std::vector<Parameter> parameters;
  std::vector<Value> values;
  std::vector<KvState> states;
  std::vector<Unit> units;  ///< The embedding, the blocks, the final norm, the head.

  static constexpr int kEmbedding = 0;
  int final_norm() const { return head() - 1; }
  int head() const { return static_cast<int>(units.size()) - 1; }
  bool tied() const {
    return units.front().steps.front().parameters == units.back().steps.back().parameters;
  }
};

/// Matches a spec with a checkpoint. A tensor that is missing, misshapen or unused is an error.
Description describe(const Spec& spec, const Checkpoint& checkpoint, const Reporter& reporter);

/// Folds additions and gates into the linear step before them. The values named in `kept` survive.
void fuse(Description& description, const std::vector<std::string>& kept = {});

}  // namespace shardfit
