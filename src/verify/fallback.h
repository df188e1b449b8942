#pragma once

#include <set>

#include "verify/model_source.h"

namespace shardfit {

/// The devices that a fault rules out. Of a link's ends that is a GPU beside the host, and else the
/// later one. A lost GPU takes all GPUs with it.
std::set<DeviceName> ruled_out_by(const Fault& fault, const Plan& plan);

/// A plan with the same budgets, context and arithmetic on the other devices. Ranks stay ranks if
/// that fits. A CheckError says why there is none.
Plan plan_without(const std::set<DeviceName>& ruled_out, const Plan& plan, ModelSource& source);

/// The devices that hold or run anything.
std::vector<std::string> devices_in_use(const Plan& plan);

}  // namespace shardfit
