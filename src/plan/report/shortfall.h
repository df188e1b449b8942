// Explains a model that does not fit: how much memory is missing, and which flags would help.
#pragma once

#include <vector>

#include "plan/parallel/parallel_plan.h"
#include "plan/search/search.h"

namespace shardfit {

// For a problem without a solution, these return the placement that needs the smallest increase of
// the budgets. The result keeps the original budgets, and so exceeds some of them.
Placement nearest_placement(const PlacementProblem& problem);
ParallelPlacement nearest_parallel_placement(const PlacementProblem& problem);

/// Returns alternative sets of flags with which the model fits. Each is verified by a search.
std::vector<Suggestion> suggest(const PlacementProblem& problem, const PlacementOptions& options,
                                const Plan& nearest, int64_t min_context);

}  // namespace shardfit
