#pragma once

#include <memory>
#include <vector>

#include "device/cpu/kernels.h"
#include "device/device.h"
#include "plan/placement.h"

namespace shardfit {

/// Keeps this thread on the NUMA node of a share of the host, where there are several.
void bind_thread_to(const DeviceName& device);

/// Refuses a placement on devices that this machine lacks.
void check_devices_exist(const Placement& placement);

/// A device for each of the placement's; null where it is given nothing. Each GPU has just passed a
/// known-answer test of the kernels that the model needs.
std::vector<std::unique_ptr<Device>> open_devices(const Description& model,
                                                  const Placement& placement,
                                                  const cpu::Kernels& kernels);

}  // namespace shardfit
