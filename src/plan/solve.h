#pragma once

#include "plan/search.h"

namespace shardfit {

struct Solution {
  Plan plan;
  Timing timing;
};

/// Settles the context and batch that the options leave open, and plans. When nothing fits, the
/// plan is the nearest, with suggestions. `program_bytes` is as in `make_plan`.
Solution solve(Problem problem, const PlacementOptions& options, const Workload& workload,
               uint64_t program_bytes);

}  // namespace shardfit
