// Explains a model that does not fit: how much memory is missing, and which flags would help.
#pragma once

#include <vector>

#include "plan/parallel/parallel_plan.h"
#include "plan/search/search.h"

namespace shardfit {

// Call these two functions when the model does not fit. They return the placement that needs the
// least extra memory. It still lists the original budgets, and exceeds some of them.
Placement nearest_placement(const PlacementProblem& problem);
ParallelPlacement nearest_parallel_placement(const PlacementProblem& problem);

/// Returns sets of flags that would each make the model fit. A placement search verifies each set.
std::vector<Suggestion> suggest(const PlacementProblem& problem, const PlacementOptions& options,
                                const Plan& nearest, int64_t min_context);

}  // namespace shardfit
