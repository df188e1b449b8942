// Chooses the device mesh (the tensor-parallel and pipeline-parallel sizes) and plans for it.
#pragma once

#include "plan/planner.h"
#include "plan/search/search.h"

namespace shardfit {

/// Plans for the mesh that `--tp` and `--pp` name. For `--tp auto`, picks the fastest mesh that
/// fits. `problem` has no devices yet, and `mapped_devices` are those that a device map names.
ExecutionPlan plan_best_mesh(const PlanRequest& request, const PlacementProblem& problem,
                             const std::vector<DeviceName>& mapped_devices, const Machine& machine,
                             const Reporter& reporter);

}  // namespace shardfit
