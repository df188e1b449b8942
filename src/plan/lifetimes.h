#pragma once

#include <cstdint>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// For each value, the last step that reads it, or else the one that assigns it. What the head
/// reads has none, since that runs again for every window of logits.
std::vector<const Step*> last_uses(const Description& model);

/// The values that a unit takes from the one before it.
std::vector<ValueId> carried_values(const Unit& unit);

/// Offsets at which values of the given sizes never overlap while both are live.
std::vector<uint64_t> assign_offsets(const Description& model, const std::vector<uint64_t>& bytes);

}  // namespace shardfit
