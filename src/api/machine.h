// Measures this machine's free memory, cores and GPUs for the planner.
#pragma once

#include "plan/devices.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Returns the machine's current resources. `untouched_bytes` is virtual memory that the caller
/// will map but mostly leave untouched. That memory counts only against the process's address-space
/// and data limits (`ulimit`).
Machine observe_machine(const Reporter& reporter, uint64_t untouched_bytes = 0);

}  // namespace shardfit
