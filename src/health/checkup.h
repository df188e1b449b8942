// Tests and benchmarks a machine's devices and links without a model.
#pragma once

#include <span>

#include "runtime/env.h"
#include "shardfit/diagnosis.h"

namespace shardfit {

/// Tests and times each device, and then the copies between the devices that passed. Uses up to 512
/// MiB of one device's budget at a time. Leaves `Checkup::limits` empty.
Checkup run_checkup(std::span<const DeviceBudget> devices, int threads, const RuntimeEnv& env);

}  // namespace shardfit
