#pragma once

#include <functional>
#include <memory>

#include "runtime/rank.h"
#include "runtime/runner.h"

namespace shardfit {

/// Rank 0, which runs its own part and gives the others their orders. After an error on any rank,
/// every call throws that error.
std::unique_ptr<Runner> lead(std::shared_ptr<const Description> model, RankSetup setup,
                             const Reporter& reporter);

/// The same, with a thread for each other rank. `open_shards` gives each rank its own files.
std::unique_ptr<Runner> lead_threads(std::shared_ptr<const Description> model, TeamPlacement placed,
                                     const Rig& rig,
                                     const std::function<std::vector<File>()>& open_shards,
                                     const Reporter& reporter);

}  // namespace shardfit
