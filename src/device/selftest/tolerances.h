// Error tolerances for op tests in which the device quantizes activations.
#pragma once

#include "device/host_call.h"

namespace shardfit {

/// Writes, for each float of the op's output, how far a correct device may differ from `reference`
/// because of activation quantization. `reference` must already have run the op. Writes nothing if
/// the op quantizes nothing.
void write_tolerances(const op::Linear& linear, const HostCall& call, float* tolerances);
void write_tolerances(const op::MoeFfn& moe, const HostCall& call, float* tolerances);

}  // namespace shardfit
