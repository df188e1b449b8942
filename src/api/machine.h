#pragma once

#include "plan/devices.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// This machine as the planner should see it now.
Machine observe_machine(const Reporter& reporter);

}  // namespace shardfit
