// Tensor-parallel plans: choosing a plan, and working out how its rules shard each node.

#pragma once

#include <string>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Says which modules are sharded and how. It uses transformers' style names, such as "colwise".
struct TpPlan {
  std::string source;  ///< "file", "config", "builtin" or "detected".
  TpRules rules;
  std::string where = "the plan";  ///< Names the plan in messages.
};

/// `choice` is the value of `--tp-plan`: "auto", "detect" or a file.
TpPlan choose_tp_plan(const std::string& choice, const Graph& model);

/// How the weights of one node are sharded.
enum class Split {
  none,
  /// Splits the weight's rows. For a matmul, those are the outputs (column parallel). For an
  /// embedding they are the entries, and for experts they are the intermediate dimension.
  rows,
  rows_gathered,  ///< Like `rows`, followed by an all-gather of the outputs.
  /// Splits the weight's columns: a matmul's inputs (row parallel), or an embedding's width.
  columns,
  experts,
};

/// Indexed by unit, then by node.
using Splits = std::vector<std::vector<Split>>;

/// Throws InputError if a style is unknown or cannot be applied to its module. Warns if a user's
/// rule matches no module.
Splits resolve_tp_plan(const TpPlan& plan, const Graph& model, const Reporter& reporter);

}  // namespace shardfit
