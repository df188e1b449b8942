// Rank 0 of a tensor-parallel or pipeline-parallel run, presented as one `Runner`.
#pragma once

#include <functional>
#include <memory>

#include "runtime/rank.h"
#include "runtime/runner.h"

namespace shardfit {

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

}  // namespace shardfit
