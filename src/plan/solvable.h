#pragma once

#include <optional>

#include "plan/search.h"

namespace shardfit {

/// A quick test, with or without a team, for when only the answer matters.
bool is_solvable(const Problem& problem);

/// The longest context, from `least` to the problem's own, that has a placement.
std::optional<int64_t> longest_context(Problem problem, int64_t least);

}  // namespace shardfit
