#pragma once

#include <optional>

#include "plan/search.h"
#include "plan/team.h"

namespace shardfit {

// For a problem with a team. Its devices are those of the ranks, in their order.

/// Divides the model as the budgets are, and places each rank's part. The disk is used only if no
/// division that it tries fits in memory.
std::optional<TeamPlacement> search_team(const Problem& problem);
/// Where it says yes, `search_team` finds a placement.
bool team_has_placement(const Problem& problem);

/// Stages take turns, and each is as slow as its slowest rank.
Timing time_team(const TeamPlacement& placed, const Hardware& hardware);

}  // namespace shardfit
