// Turns one placement problem into a finished `Plan`, with its notes and suggestions.
#pragma once

#include "plan/search/search.h"

namespace shardfit {

struct Solution {
  Plan plan;
  Timing timing;
};

/// Chooses the context and batch if the options leave them open, and then plans. If nothing fits,
/// the result is the nearest plan, with suggestions. `program_bytes` is as in `make_plan`.
Solution solve(PlacementProblem problem, const PlacementOptions& options, const Workload& workload,
               uint64_t program_bytes);

}  // namespace shardfit
