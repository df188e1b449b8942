// A health check and benchmark of the machine's devices.
#pragma once

#include "shardfit/diagnosis.h"
#include "shardfit/plan.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Tests and benchmarks the devices that `options` selects, and the links between them. Needs no
/// model.
Checkup doctor(const PlacementOptions& options = {}, const Reporter& reporter = {});

}  // namespace shardfit
