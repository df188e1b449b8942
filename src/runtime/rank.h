// One rank of a parallel run: loading its shard, and following the commands of rank 0.
#pragma once

#include <memory>

#include "runtime/executor.h"
#include "runtime/guard/checked_communicator.h"

namespace shardfit {

/// What rank 0 tells all ranks to do next. Only rank 0 has the KV slots, samples and prints.
struct RankCommand {
  enum class Kind { forward, logits, trace, scan_weights, disk_bytes, end };

  Kind kind = Kind::end;
  int64_t output = 0;
  int64_t tokens = 0;  ///< Rank 0's token count, for another process's `FaultInjector`.
};

/// What a rank needs to load its shard.
struct RankSetup {
  const ParallelPlacement& parallel_placement;
  std::shared_ptr<Transport> transport;
  RuntimeEnv env;
  std::vector<File> shards;
};

/// One rank's shard, loaded.
struct Rank {
  /// All ranks must call this together. The setup's transport must outlive the result.
  static Rank load(RankSetup setup, const Reporter& reporter);
  /// All ranks must call this together, after they have sent their logits.
  void verify() const {
    if (checked_communicator != nullptr) checked_communicator->verify();
  }

  std::unique_ptr<Executor> executor;
  /// The executor's communicator if `CheckConfig::enabled` is set, and otherwise null.
  CheckedCommunicator* checked_communicator = nullptr;
};

/// Gathers every rank's trace on rank 0. All ranks must call this together.
std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport);

/// The main loop of every rank except 0. Loads the shard, sends its warnings to rank 0, and serves
/// commands until `end`. An error is raised on the transport instead of being thrown.
void run_follower(RankSetup setup) noexcept;

}  // namespace shardfit
