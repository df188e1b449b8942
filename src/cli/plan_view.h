#pragma once

#include <string>

#include "shardfit/plan.h"

namespace shardfit::cli {

/// A table with a memory bar for each device, where the modules go, and what to do if it does not
/// fit.
std::string render_plan(const Plan& plan);

// Its parts.
std::string settings_text(const Plan& plan);
std::string details_text(const Plan& plan);
std::string verdict(const Plan& plan);
std::string home_text(const ModulePlacement& entry);
std::string range_text(const IndexRange& range);

}  // namespace shardfit::cli
