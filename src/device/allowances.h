// Error tolerances for op tests in which the device quantizes activations.
#pragma once

#include "device/host_call.h"

namespace shardfit {

/// Writes, for each float of the op's output, how far a correct device may differ from `reference`
/// because of activation quantization. `reference` must already have run the op. Writes nothing if
/// the op quantizes nothing.
void allow_for_rounding(const op::Linear& linear, const HostCall& call, float* allowances);
void allow_for_rounding(const op::Experts& experts, const HostCall& call, float* allowances);

}  // namespace shardfit
