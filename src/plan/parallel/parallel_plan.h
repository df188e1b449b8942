// The types of a tensor-parallel or pipeline-parallel plan, and their conversion to and from the
// public `Plan`.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/passes/shard.h"
#include "plan/placement.h"

namespace shardfit {

/// `pp` pipeline stages with `tp` tensor-parallel ranks each.
struct DeviceMesh {
  int tp = 1;
  int pp = 1;

  int ranks() const { return tp * pp; }
  /// Returns the tensor-parallel group of `rank`, which is all the ranks of its stage.
  Range group_of(int rank) const { return Range{0, tp}.shifted(rank - rank % tp); }
};

/// The ranks that run a model together, and the rules for sharding it. Ranks are numbered stage by
/// stage.
struct ParallelPlan {
  /// Throws InputError if `rules` cannot be applied to the model, or if there are more stages than
  /// layers.
  ParallelPlan(const Graph& model, const DeviceMesh& shape, TpPlan rules,
               std::vector<RankResources> resources, const Reporter& reporter);

  DeviceMesh mesh;
  TpPlan tp_plan;
  Splits splits;
  std::vector<RankResources> rank_resources;
};

/// One rank's shard of the model, and its placement on the rank's single device.
struct RankPlacement {
  double share = 1;
  Range layers;
  std::shared_ptr<const Shard> shard;
  Placement placement;
};

/// Shards the model. `shares` gives each rank's relative size, and `layers` gives each stage's
/// layers. Each result's `placement` is left empty.
std::vector<RankPlacement> shard_for_ranks(const ParallelPlan& parallel, const Graph& model,
                                           std::span<const double> shares,
                                           std::span<const Range> layers);

/// The counterpart of `Placement` for several ranks.
struct ParallelPlacement {
  ParallelPlan parallel;
  std::vector<RankPlacement> ranks;
};

/// The counterparts of `record_placement` and `placement_of` for several ranks.
void record_parallel_placement(const Graph& model, const ParallelPlacement& placed,
                               uint64_t program_bytes, Plan& plan);
ParallelPlacement parallel_placement_of(const Plan& plan, const Graph& model);

}  // namespace shardfit
