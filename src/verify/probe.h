#pragma once

#include <optional>

#include "verify/replay.h"

namespace shardfit {

/// Runs a few tokens as a prefill, then the last of them again through the cache, and empties that.
/// Returns whether the logits were finite and not utterly different. No size of a logit is wrong
/// for every model, so a failure is only a reason to `compare`.
bool passes_probe(Runner& runner);

/// The first block that leaves a value that is not finite, with its device, if there is one.
std::optional<BlockOutput> first_not_finite(const std::function<void(const TraceReader&)>& replay);
/// What to say if `replay_alone` has one.
std::string blame_for_overflow(const std::string& module);

/// The length of the difference over that of `right`. It is infinite unless `found` is finite.
double relative_error(std::span<const float> found, std::span<const float> right);

}  // namespace shardfit
