#pragma once

#include "device/host_call.h"

namespace shardfit::reference {

/// The slow, obvious meaning of an operation, summed in doubles. Fast kernels are tested against
/// it.
void run(const Op& operation, const HostCall& call);

}  // namespace shardfit::reference
