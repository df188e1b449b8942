#pragma once

#include <string>
#include <vector>

#include "plan/devices.h"

namespace shardfit {

/// Where a process stands among the ranks on its host.
struct Neighbours {
  struct Turn {
    int index = 0;
    int count = 1;
  };

  Turn on_host;
  Turn on_gpus;      ///< Of those that see the same GPUs.
  int on_cores = 1;  ///< How many are bound to the same cores.
};

/// `--threads`, or one for each core that falls to this process.
int process_threads(const PlacementOptions& options, const Machine& machine, int sharers = 1);

/// For ranks that are threads: the devices named, else the first GPUs, else shares of the host.
std::vector<Seat> seat_threads(const PlacementOptions& options, const Machine& machine,
                               uint64_t program_bytes, int ranks);

/// For a rank that is a process. A budget that the options give is its own; a default is shared.
Seat seat_process(const PlacementOptions& options, const Machine& machine, uint64_t program_bytes,
                  const Neighbours& neighbours);

/// Those that could each be a rank: the GPUs if there are any, and else all.
std::vector<DeviceBudget> possible_ranks(std::vector<DeviceBudget> devices);

}  // namespace shardfit
