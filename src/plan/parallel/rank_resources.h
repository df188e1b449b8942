// Decides which device, memory budget and threads each rank gets.
#pragma once

#include <vector>

#include "plan/devices.h"

namespace shardfit {

/// Describes which other ranks share this process's host, GPUs and cores.
struct LocalRanks {
  struct Position {
    int index = 0;
    int count = 1;
  };

  Position on_host;
  Position on_gpus;  ///< Among the ranks that see the same GPUs.
  int on_cores = 1;  ///< Number of ranks that are bound to the same cores.
};

/// Returns `--threads` if it is given, and otherwise this process's share of the cores.
int process_threads(const PlacementOptions& options, const Machine& machine,
                    int ranks_on_cores = 1);

/// Returns each rank's resources when the ranks are threads of this process. The ranks get the
/// devices that `options` names, or by default the first GPUs. Without GPUs, they divide the host
/// equally.
std::vector<RankResources> thread_rank_resources(const PlacementOptions& options,
                                                 const Machine& machine, uint64_t program_bytes,
                                                 int ranks);

/// Returns this rank's resources when each rank is a process. A memory budget in `options` belongs
/// to this rank alone. A default budget is divided among the local ranks that use the device.
RankResources process_rank_resources(const PlacementOptions& options, const Machine& machine,
                                     uint64_t program_bytes, const LocalRanks& local_ranks);

/// Returns the devices that could each run a rank. If any GPU has a budget, only GPUs qualify.
std::vector<DeviceBudget> possible_ranks(std::vector<DeviceBudget> devices);

}  // namespace shardfit
