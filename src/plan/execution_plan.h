// `ExecutionPlan`: what the planner returns and the runtime loads.
#pragma once

#include <memory>
#include <optional>

#include "plan/parallel/parallel_plan.h"

namespace shardfit {

struct ExecutionPlan {
  std::shared_ptr<const Graph> graph;
  Placement placement;  ///< With several ranks, this is rank 0's placement.
  std::optional<ParallelPlacement> parallel;
  /// The same plan as users see and save it, with its byte counts, notes and suggestions.
  Plan report;
};

/// Converts a `Plan` to an `ExecutionPlan`. It validates the plan, which may come from a user's
/// file. It does not recompute the plan's memory use.
ExecutionPlan from_report(Plan report, std::shared_ptr<const Graph> graph);

/// Like `from_report`, but recomputes the memory use. A new release may need more scratch memory
/// than the saved plan did. If that alone exceeds a budget, the prefill chunk size is lowered to
/// fit.
ExecutionPlan recount_plan(const Plan& saved, const std::shared_ptr<const Graph>& graph,
                           uint64_t program_bytes);

}  // namespace shardfit
