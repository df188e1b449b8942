#pragma once

#include <string>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Which modules are cut among tensor-parallel ranks, and how, in the words of transformers.
struct TpPlan {
  std::string source;  ///< "file", "config", "builtin" or "detected".
  TpRules rules;
  std::string where = "the plan";  ///< For messages.
};

/// `choice` is what `--tp-plan` takes: "auto", "detect" or a file.
TpPlan choose_tp_plan(const std::string& choice, const Description& model);

/// How the weights of one step are cut.
enum class Split {
  none,
  rows,           ///< The outputs of a product, or the entries of a table. Of experts: their width.
  rows_gathered,  ///< The same, and then every rank gets all outputs.
  columns,        ///< The inputs of a product, or the width of a table.
  experts,
};

/// For each step of each unit.
using Splits = std::vector<std::vector<Split>>;

/// A style that is unknown, or that a module cannot take, is an InputError. A user's rule that
/// names nothing gets a warning.
Splits resolve(const TpPlan& plan, const Description& model, const Reporter& reporter);

}  // namespace shardfit
