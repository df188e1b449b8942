#pragma once

#include <optional>
#include <vector>

#include "base/json.h"
#include "plan/packing.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// The device that stores each unit; none means disk.
using DeviceMap = std::vector<std::optional<DeviceName>>;

/// Reads a map by accelerate's rule: a key covers the names under it, and the nearest key wins.
DeviceMap read_device_map(const JsonField& document, const Description& model,
                          const Reporter& reporter);

/// The strategy that follows a map. Units on disk run beside their neighbours where there is room.
std::optional<Packing> follow(Packing packing, const DeviceMap& map);

}  // namespace shardfit
