// Converts between unit placements and the list of named modules in the public `Plan`.
#pragma once

#include <vector>

#include "model/graph/graph.h"
#include "plan/devices.h"
#include "plan/unit_placement.h"

namespace shardfit {

/// Lists the placements by module name. No listed module contains another. A block has one entry,
/// or one entry per child module if its experts are placed separately.
std::vector<ModulePlacement> module_placements(const Graph& model, const Assignment& assignment,
                                               const std::vector<DeviceBudget>& devices);

/// The inverse of `module_placements`. It validates `entries`, which may come from a user's file.
Assignment read_assignment(const Graph& model, const std::vector<ModulePlacement>& entries,
                           const std::vector<DeviceBudget>& devices);

}  // namespace shardfit
