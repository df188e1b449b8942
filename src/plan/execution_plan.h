// `ExecutionPlan`: what the planner returns and the runtime loads.
#pragma once

#include <memory>
#include <optional>

#include "plan/parallel/parallel_plan.h"

namespace shardfit {

struct ExecutionPlan {
  std::shared_ptr<const Graph> graph;
  Placement placement;  ///< With several ranks, that of rank 0.
  std::optional<ParallelPlacement> parallel;
  /// The same plan as users see and save it, with its byte counts, notes and suggestions.
  Plan report;
};

/// Converts a `Plan` to an `ExecutionPlan`. It validates the plan, which may come from a user's
/// file. The byte counts stay as they are.
ExecutionPlan from_report(Plan report, std::shared_ptr<const Graph> graph);

/// Like `from_report`, but counts the bytes again. If only the scratch has outgrown a budget, which
/// can happen between releases, it lowers the chunk size to fit.
ExecutionPlan recount_plan(const Plan& saved, const std::shared_ptr<const Graph>& graph,
                           uint64_t program_bytes);

}  // namespace shardfit
