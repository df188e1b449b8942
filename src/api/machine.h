#pragma once

#include "plan/devices.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// This machine as the planner should see it now. `untouched_bytes` are mappings that the work will
/// make but hardly use. Only a limit on the process's address space or data counts them.
Machine observe_machine(const Reporter& reporter, uint64_t untouched_bytes = 0);

}  // namespace shardfit
