#pragma once

#include <optional>

#include "api/files_state.h"
#include "plan/placement.h"

namespace shardfit {

/// Where a model trains, and its teacher beside it in the same budgets.
struct TrainingPlan {
  struct Question {
    ModelFiles::State& files;
    const Description& model;
    ModelFiles::State* teacher;
    const PlacementOptions& options;
    const Plan* given;
    Workload workload;
    Training training;
  };

  explicit TrainingPlan(const Question& question);

  Plan plan;  ///< Its devices count both.
  // If that fits.
  Placement placement;
  std::optional<Placement> teacher;
};

}  // namespace shardfit
