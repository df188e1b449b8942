#pragma once

#include "model/description.h"
#include "plan/devices.h"
#include "shardfit/plan.h"

namespace shardfit {

/// Plans a model. When nothing fits, the plan says so, with the shortfall and suggestions.
/// `program_bytes` is the host memory that the process takes apart from the model.
Plan make_plan(const Description& model, const PlacementOptions& options, const Workload& workload,
               const Machine& machine, uint64_t program_bytes, const Reporter& reporter);

}  // namespace shardfit
