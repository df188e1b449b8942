// The reference device, whose simple and slow kernels define the correct result of every op.
#pragma once

#include <memory>
#include <optional>

#include "device/device.h"

namespace shardfit {

/// Each queue is a thread that runs as far ahead as events allow. With a `stress_seed`, the queues
/// stall at random and dead memory is filled with NaN, so that a missing event or a wrong lifetime
/// changes the result.
std::unique_ptr<Device> make_reference_device(std::optional<uint32_t> stress_seed = std::nullopt);

}  // namespace shardfit
