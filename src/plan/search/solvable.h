// Feasibility tests that are cheaper than a full search.
#pragma once

#include <optional>

#include "plan/search/search.h"

namespace shardfit {

/// Returns whether the problem has a placement, on one rank or on several.
bool is_solvable(const PlacementProblem& problem);

/// Returns the longest context that has a placement, between `least` and the problem's own.
std::optional<int64_t> longest_context(PlacementProblem problem, int64_t least);

}  // namespace shardfit
