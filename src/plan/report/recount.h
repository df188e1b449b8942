// Helpers for reusing a saved plan.
#pragma once

#include "model/graph/graph.h"
#include "shardfit/plan.h"

namespace shardfit {

/// Recomputes the byte counts of a saved plan. If only the scratch has outgrown a budget, which can
/// happen between releases, it lowers the chunk size to fit.
Plan recount_plan(const Plan& saved, const Graph& model, uint64_t program_bytes);

/// Returns options under which a new plan has the same weights and numerics as `plan`.
PlacementOptions same_weights_as(const Plan& plan);

}  // namespace shardfit
