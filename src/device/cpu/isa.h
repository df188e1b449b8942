// Chooses the CPU instruction set at load time, and checks its kernels with known-answer tests.
#pragma once

#include <vector>

#include "device/cpu/kernels.h"
#include "device/device.h"
#include "shardfit/reporter.h"

namespace shardfit::cpu {

/// Runs small op tests of every kernel on a host device. The memory that they allocate stays
/// allocated until the device is destroyed.
bool passes_known_answer_tests(Device& device, int threads);

/// Returns the kernel sets that this CPU can run, best first.
std::vector<const Kernels*> runnable_kernels();

/// Returns the first candidate that passes the known-answer tests, and warns about each one that
/// fails. Throws `CheckError` if all fail.
const Kernels& first_passing(const std::vector<const Kernels*>& candidates,
                             const Reporter& reporter);

/// Returns the best kernel set that passes its tests, or the set that `SHARDFIT_ISA` names.
const Kernels& choose_kernels(const Reporter& reporter);

}  // namespace shardfit::cpu
