// The CPU device, which runs the tuned SIMD kernels on a thread pool.
#pragma once

#include <memory>
#include <optional>

#include "device/cpu/kernels.h"
#include "device/device.h"

namespace shardfit {

/// Devices that never work at the same time may share a pool. If `numa_node` is set, the device's
/// memory is bound to that node.
std::unique_ptr<Device> make_cpu_device(const cpu::Kernels& kernels,
                                        std::shared_ptr<ThreadPool> pool,
                                        std::optional<int> numa_node = std::nullopt);

}  // namespace shardfit
