// Decides which device, memory budget and threads each rank gets.
#pragma once

#include <vector>

#include "plan/devices.h"

namespace shardfit {

/// The position of a process among the ranks on its host.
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

/// Returns the resources of ranks that are threads of this process. They get the devices that the
/// options name. By default they get the first GPUs, or else equal shares of the host.
std::vector<RankResources> thread_rank_resources(const PlacementOptions& options,
                                                 const Machine& machine, uint64_t program_bytes,
                                                 int ranks);

/// Returns the resources of a rank that is a process. A budget from the options belongs to this
/// rank alone. A default budget is divided among the local ranks that use the device.
RankResources process_rank_resources(const PlacementOptions& options, const Machine& machine,
                                     uint64_t program_bytes, const LocalRanks& local_ranks);

/// Returns the devices that could each hold a rank: the GPUs if there are any, and otherwise all.
std::vector<DeviceBudget> possible_ranks(std::vector<DeviceBudget> devices);

}  // namespace shardfit
