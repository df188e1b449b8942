// Chooses the device mesh (the tensor-parallel and pipeline-parallel sizes) and plans for it.
#pragma once

#include "plan/search/search.h"

namespace shardfit {

/// The arguments of `make_plan`, and the part of the problem that is the same for every mesh.
struct PlanRequest {
  const PlacementProblem& problem;  ///< Its devices are not filled in yet.
  const std::vector<DeviceName>& mapped_devices;
  const PlacementOptions& options;
  const Workload& workload;
  const Machine& machine;
  uint64_t program_bytes;
  const Reporter& reporter;
};

/// Plans for the mesh that `--tp` and `--pp` name. For `--tp auto`, picks the fastest mesh that
/// fits.
Plan plan_best_mesh(const PlanRequest& request);

}  // namespace shardfit
