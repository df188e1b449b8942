// Renders a plan as HTML, for `plan --html`.
#pragma once

#include <string>

#include "shardfit/plan.h"

namespace shardfit::cli {

/// Returns a self-contained HTML page, with no scripts or external resources.
std::string render_plan_page(const Plan& plan);

}  // namespace shardfit::cli
