#pragma once

#include "plan/devices.h"

namespace shardfit {

/// This machine as the planner should see it now.
Machine observe_machine();

}  // namespace shardfit
