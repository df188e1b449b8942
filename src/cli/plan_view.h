// Renders a plan as text for the terminal.
#pragma once

#include <string>

#include "shardfit/plan.h"

namespace shardfit::cli {

/// Returns a memory table with a bar for each device, the placement of the modules, and suggestions
/// if the model does not fit.
std::string render_plan(const Plan& plan);

// These return parts of `render_plan`'s text. The HTML page uses them too.
std::string settings_text(const Plan& plan);
std::string details_text(const Plan& plan);
std::string verdict_text(const Plan& plan);
std::string placement_text(const ModulePlacement& entry);
std::string range_text(const IndexRange& range);

}  // namespace shardfit::cli
