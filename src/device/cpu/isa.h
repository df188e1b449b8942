#pragma once

#include <vector>

#include "device/cpu/kernels.h"
#include "device/device.h"
#include "shardfit/reporter.h"

namespace shardfit::cpu {

/// Runs small cases of every kernel on a device of the host, which keeps their memory.
bool gives_known_answers(Device& device, int threads);

/// The sets that this CPU can run, best first.
std::vector<const Kernels*> runnable_kernels();

/// The first candidate that passes a known-answer test, with a warning for each that does not.
const Kernels& first_sound(const std::vector<const Kernels*>& candidates, const Reporter& reporter);

/// The best sound set, or the one that `SHARDFIT_ISA` names.
const Kernels& choose_kernels(const Reporter& reporter);

}  // namespace shardfit::cpu
