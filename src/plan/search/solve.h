// Turns one placement problem into a finished plan, with its notes and suggestions.
#pragma once

#include "plan/planner.h"
#include "plan/search/search.h"

namespace shardfit {

struct Solution {
  ExecutionPlan plan;
  Timing timing;
};

/// Chooses the context and batch if the options leave them open, and then plans. If nothing fits,
/// the result is the plan that comes closest to fitting, with suggestions.
Solution solve(const PlanRequest& request, PlacementProblem problem);

}  // namespace shardfit
