#pragma once

#include <memory>
#include <optional>

#include "device/device.h"

namespace shardfit {

/// The device of obvious kernels. Its queues are threads, as far ahead of each other as events
/// allow. With a `stress_seed` they stall at random, and memory that holds nothing live is filled
/// with NaN, so that a missing event or a wrong lifetime shows in the result.
std::unique_ptr<Device> make_reference_device(std::optional<uint32_t> stress_seed = std::nullopt);

}  // namespace shardfit
