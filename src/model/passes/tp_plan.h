// Tensor-parallel plans: choosing a plan, and resolving its rules to a split for each node.

#pragma once

#include <string>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Which modules are sharded and how, in the styles of transformers ("colwise", "rowwise").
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
  /// By a matmul's outputs (column parallel), an embedding's entries, or the intermediate size of
  /// experts.
  rows,
  rows_gathered,  ///< Like `rows`, followed by an all-gather of the outputs.
  columns,        ///< By a matmul's inputs (row parallel), or by an embedding's width.
  experts,
};

/// Indexed by unit, then by node.
using Splits = std::vector<std::vector<Split>>;

/// A style that is unknown or does not suit its module is an InputError. A user's rule that matches
/// no module gives a warning.
Splits resolve_tp_plan(const TpPlan& plan, const Graph& model, const Reporter& reporter);

}  // namespace shardfit
