#pragma once

#include <string>

#include "shardfit/plan.h"

namespace shardfit::cli {

/// A table with a memory bar for each device, where the modules go, and what to do if it does not
/// fit.
std::string render_plan(const Plan& plan);

}  // namespace shardfit::cli
