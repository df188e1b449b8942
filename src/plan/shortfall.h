#pragma once

#include <vector>

#include "plan/search.h"
#include "plan/team.h"

namespace shardfit {

// For a problem without a solution: the placement that the least growth of the budgets allows.
// It keeps the problem's own budgets, and so exceeds some.
Placement nearest_placement(const Problem& problem);
TeamPlacement nearest_team_placement(const Problem& problem);

/// Changes that each solve the problem, as a search has confirmed.
std::vector<Suggestion> suggest(const Problem& problem, const PlacementOptions& options,
                                const Plan& nearest, int64_t least_context);

}  // namespace shardfit
