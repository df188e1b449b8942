// The placement search for several ranks. The problem must have a `ParallelPlan`, and its devices
// must be those of the ranks, in rank order.
#pragma once

#include <optional>

#include "plan/parallel/parallel_plan.h"
#include "plan/search/search.h"

namespace shardfit {

/// Shards the model in proportion to the budgets, and places each rank's shard. It tries several
/// ways to divide the model, and offloads to disk only if none fits in memory.
std::optional<ParallelPlacement> search_parallel(const PlacementProblem& problem);
/// A quick feasibility test. If it returns true, `search_parallel` finds a placement.
bool has_parallel_placement(const PlacementProblem& problem);

/// Assumes that pipeline stages run one after another, and that each waits for its slowest rank.
Timing parallel_timing(const ParallelPlacement& placed, const Hardware& hardware);

}  // namespace shardfit
