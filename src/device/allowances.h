#pragma once

#include "device/host_call.h"

namespace shardfit {

/// Writes how far a sound device may stray from `reference` by rounding, for each float of the
/// operation's output. `reference` must have run. Where nothing is rounded, nothing is written.
void allow_for_rounding(const op::Linear& linear, const HostCall& call, float* allowances);
void allow_for_rounding(const op::Experts& experts, const HostCall& call, float* allowances);

}  // namespace shardfit
