#pragma once

#include <span>

#include "runtime/rig.h"
#include "shardfit/diagnosis.h"

namespace shardfit {

/// Tests and times each device, and the links between the sound ones. It takes up to 512 MiB of one
/// budget at a time, and leaves `limits` empty.
Checkup check_up(std::span<const DeviceBudget> devices, int threads, const Rig& rig);

}  // namespace shardfit
