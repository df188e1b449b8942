// Turns one placement problem into a finished plan, with its notes and suggestions.
#pragma once

#include "plan/planner.h"
#include "plan/search/search.h"

namespace shardfit {

/// The planner lowers a default context no further than this.
int64_t least_useful_context(const ModelConfig& model);
// These add a note if `to` is less than `from`.
void note_lowered_batch(int64_t from, int64_t to, Plan& plan);
void note_lowered_context(int64_t from, int64_t to, Plan& plan);

struct Solution {
  ExecutionPlan plan;
  Timing timing;
};

/// Plans the model. It also chooses the context length and batch size, unless the options set them.
/// If nothing fits, the result is the plan that comes closest to fitting, with suggestions.
Solution solve(const PlanRequest& request, PlacementProblem problem);

/// Searches with the problem's settings as they are. Returns nullopt if nothing fits.
std::optional<Solution> place(const PlanRequest& request, const PlacementProblem& problem);

Timing timing_of(const ExecutionPlan& plan, const Hardware& hardware);

}  // namespace shardfit
