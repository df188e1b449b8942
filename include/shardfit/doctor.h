#pragma once

#include "shardfit/diagnosis.h"
#include "shardfit/plan.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Tests and times the devices that the options select, and the links between them, with no model.
Checkup doctor(const PlacementOptions& options = {}, const Reporter& reporter = {});

}  // namespace shardfit
