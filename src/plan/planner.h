// The planner's entry points. They turn a graph, the options and a machine into a `Plan`.
#pragma once

#include "model/graph/graph.h"
#include "plan/memory/memory_profile.h"
#include "shardfit/plan.h"

namespace shardfit {

/// Plans a model. When nothing fits, the plan says so, with the shortfall and suggestions.
/// `program_bytes` is the host memory that the process takes apart from the model.
Plan make_plan(const Graph& model, const PlacementOptions& options, const Workload& workload,
               const Machine& machine, uint64_t program_bytes, const Reporter& reporter);

/// Plans the training of a graph from `prepare_training`, without tensor or pipeline parallelism.
/// The workload's context and batch are never lowered. If `given` is not null, the modules are
/// stored where that plan has them.
Plan make_training_plan(const Graph& model, const PlacementOptions& options,
                        const Workload& workload, const TrainingConfig& training,
                        const Machine& machine, uint64_t program_bytes, const Reporter& reporter,
                        const Plan* given = nullptr);

}  // namespace shardfit
