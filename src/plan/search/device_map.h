// Reads an accelerate-style `device_map` and turns it into a placement.
#pragma once

#include <optional>
#include <vector>

#include "base/json.h"
#include "plan/search/packing.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// The device that stores each unit. `nullopt` means the disk.
using DeviceMap = std::vector<std::optional<DeviceName>>;

/// Reads a device map by accelerate's rule: a key covers all modules under it, and the most
/// specific key wins.
DeviceMap read_device_map(const JsonField& document, const Graph& model, const Reporter& reporter);

/// Returns where a saved plan stores each unit.
DeviceMap device_map_of(const Plan& plan, const Graph& model, const Reporter& reporter);

/// Stores each unit where `map` says. A unit on disk runs on the previous unit's device if that
/// device has room, and otherwise on the first device with room.
std::optional<Packing> apply_device_map(Packing packing, const DeviceMap& map);

}  // namespace shardfit
