// Plans a training run.
#pragma once

#include <optional>

#include "api/files_state.h"
#include "plan/placement.h"

namespace shardfit {

/// The placements of the model that trains and of its teacher, which share the same budgets.
struct TrainingPlan {
  struct Inputs {
    ModelFiles::State& files;
    const Graph& model;
    ModelFiles::State* teacher;
    const PlacementOptions& options;
    const Plan* given;
    Workload workload;
    TrainingConfig training;
  };

  explicit TrainingPlan(const Inputs& inputs);

  Plan plan;  ///< Its device totals include the teacher.
  // The placements are valid only if the plan fits.
  Placement placement;
  std::optional<Placement> teacher;
};

}  // namespace shardfit
