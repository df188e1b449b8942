#pragma once

#include <string>

#include "shardfit/plan.h"

namespace shardfit::cli {

/// One HTML page that draws a plan. It has no script, and loads nothing.
std::string render_plan_page(const Plan& plan);

}  // namespace shardfit::cli
