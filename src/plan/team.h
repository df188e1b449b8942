#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/shard.h"
#include "plan/placement.h"

namespace shardfit {

/// How many ranks cut each layer, and how many pipeline stages there are of those.
struct RankGrid {
  int tp = 1;
  int pp = 1;

  int ranks() const { return tp * pp; }
  /// The ranks of the same stage.
  Range group_of(int rank) const { return Range{0, tp}.shifted(rank - rank % tp); }
};

/// Ranks that are to run a model together. They are numbered stage by stage.
struct Team {
  /// An InputError if the plan does not suit the model, or there are more stages than layers.
  Team(const Description& model, const RankGrid& shape, TpPlan cuts, std::vector<Seat> places,
       const Reporter& reporter);

  RankGrid grid;
  TpPlan plan;
  Splits splits;
  std::vector<Seat> seats;
};

/// What one rank holds, and how it runs that on its one device.
struct RankPlacement {
  double share = 1;
  Range layers;
  std::shared_ptr<const Shard> shard;
  Placement placement;
};

/// Cuts a model by the ranks' shares and each stage's layers. The placements are left open.
std::vector<RankPlacement> cut_for(const Team& team, const Description& model,
                                   std::span<const double> shares, std::span<const Range> layers);

/// As `Placement`, for a team.
struct TeamPlacement {
  Team team;
  std::vector<RankPlacement> ranks;
};

/// As `record_placement` and `placement_of`.
void record_team(const Description& model, const TeamPlacement& placed, uint64_t program_bytes,
                 Plan& plan);
TeamPlacement team_of(const Plan& plan, const Description& model);

}  // namespace shardfit
