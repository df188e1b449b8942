#pragma once

#include "plan/search.h"

namespace shardfit {

/// All that `make_plan` was asked, and the problem as far as no grid changes it.
struct Question {
  const Problem& problem;  ///< Without devices.
  const std::vector<DeviceName>& mapped_devices;
  const PlacementOptions& options;
  const Workload& workload;
  const Machine& machine;
  uint64_t program_bytes;
  const Reporter& reporter;
};

/// Plans the grid that `--tp` and `--pp` name, or for `--tp auto` the fastest that fits.
Plan plan_best_grid(const Question& question);

}  // namespace shardfit
