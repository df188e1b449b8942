#pragma once

#include <vector>

#include "model/description.h"
#include "plan/devices.h"
#include "plan/home.h"

namespace shardfit {

/// Homes under the names of modules, of which none lies inside another. A block is one entry, or
/// one for each of its children where its experts lie apart.
std::vector<ModulePlacement> list_modules(const Description& model, const Assignment& homes,
                                          const std::vector<DeviceBudget>& devices);

/// The reverse, for a list that may come from a user's file.
Assignment read_homes(const Description& model, const std::vector<ModulePlacement>& entries,
                      const std::vector<DeviceBudget>& devices);

}  // namespace shardfit
