// The placement search for several ranks. The problem must have a `ParallelPlan`, and its devices
// must be those of the ranks, in rank order.
#pragma once

#include <optional>

#include "plan/search.h"
#include "plan/team.h"

namespace shardfit {

/// Shards the model in proportion to the budgets, and places each rank's shard. It uses the disk
/// only if none of the divisions that it tries fits in memory.
std::optional<TeamPlacement> search_team(const Problem& problem);
/// A quick feasibility test. If it returns true, `search_parallel` finds a placement.
bool team_has_placement(const Problem& problem);

/// Predicts the time. Stages run one after another, and each is as slow as its slowest rank.
Timing time_team(const TeamPlacement& placed, const Hardware& hardware);

}  // namespace shardfit
