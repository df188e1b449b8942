// Runs a model on tensor-parallel or pipeline-parallel ranks. Rank 0 leads, and the others follow.
#pragma once

#include <functional>
#include <memory>

#include "runtime/env.h"
#include "runtime/runner.h"

namespace shardfit {

struct RankSetup {
  const ParallelPlacement& parallel_placement;
  std::shared_ptr<Transport> transport;
  RuntimeEnv env;
  std::vector<File> shards;
};

/// Loads rank 0, which runs its own shard and sends commands to the other ranks. After an error on
/// any rank, every call throws that error.
std::unique_ptr<Runner> make_leader(std::shared_ptr<const Graph> model, RankSetup setup,
                                    const Reporter& reporter);

/// Like `make_leader`, but also starts a thread for each other rank. `open_shards` opens the
/// checkpoint's files anew for each rank.
std::unique_ptr<Runner> make_threaded_leader(std::shared_ptr<const Graph> model,
                                             ParallelPlacement parallel_placement,
                                             const RuntimeEnv& env,
                                             const std::function<std::vector<File>()>& open_shards,
                                             const Reporter& reporter);

/// The main loop of every rank except 0. Loads the shard, sends its warnings to rank 0, and runs
/// rank 0's commands until it is told to stop. Errors go to `Transport::raise` and are not thrown.
void run_follower(RankSetup setup) noexcept;

}  // namespace shardfit
