#pragma once

#include <memory>
#include <optional>

#include "device/cpu/kernels.h"
#include "device/device.h"

namespace shardfit {

/// Devices that never work at the same time may share a pool. With a `numa_node`, the device's
/// memory is bound there.
std::unique_ptr<Device> make_cpu_device(const cpu::Kernels& kernels,
                                        std::shared_ptr<ThreadPool> pool,
                                        std::optional<int> numa_node = std::nullopt);

}  // namespace shardfit
