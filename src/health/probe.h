// Quick checks that a loaded model gives plausible, finite results.
#pragma once

#include <optional>

#include "health/replay.h"

namespace shardfit {

/// Prefills a few tokens, runs the last of them again as decode steps, and empties the slot.
/// Returns whether the two sets of logits are finite and roughly agree. No threshold is right for
/// every model, so a failure is only a reason to call `compare_with_cpu`.
bool passes_probe(Runner& runner);

/// Returns the first block output that has NaN or infinity, if there is one.
std::optional<BlockOutput> first_non_finite_block(
    const std::function<void(const TraceReader&)>& replay);
/// Returns the message for a module whose output is not finite even in `replay_on_cpu`.
std::string overflow_message(const std::string& module);

/// Returns the L2 norm of `actual - expected`, divided by that of `expected`. The result is
/// infinite if `actual` has NaN or infinity.
double relative_error(std::span<const float> actual, std::span<const float> expected);

}  // namespace shardfit
