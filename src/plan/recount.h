#pragma once

#include "model/description.h"
#include "shardfit/plan.h"

namespace shardfit {

/// A saved plan with its bytes counted anew. Where only the scratch has outgrown a budget, as it
/// may from one release to the next, the chunks shrink.
Plan counted_again(const Plan& saved, const Description& model, uint64_t program_bytes);

/// The options under which another plan holds and computes the same weights as this one.
PlacementOptions same_weights_as(const Plan& plan);

}  // namespace shardfit
