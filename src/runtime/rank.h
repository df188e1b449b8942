// One rank of a parallel run: loading its shard, and following the commands of rank 0.
#pragma once

#include <memory>

#include "runtime/executor.h"
#include "runtime/guard/guarded_link.h"

namespace shardfit {

/// What rank 0 tells all ranks to do next. Only rank 0 has the KV slots, samples and prints.
struct Order {
  enum class Kind { forward, logits, trace, scan_weights, disk_bytes, end };

  Kind kind = Kind::end;
  int64_t output = 0;
  int64_t tokens = 0;  ///< Rank 0's token count, for another process's `FaultInjector`.
};

/// What a rank needs to load its shard.
struct RankSetup {
  const ParallelPlacement& placed;
  std::shared_ptr<Transport> transport;
  Rig rig;
  std::vector<File> shards;
};

/// One rank's shard, loaded.
struct Rank {
  /// All ranks must call this together. The setup's transport must outlive the result.
  static Rank load(RankSetup setup, const Reporter& reporter);
  /// All ranks must call this together, after they have sent their logits.
  void check() const {
    if (guard != nullptr) guard->check();
  }

  std::unique_ptr<Executor> executor;
  /// The executor's communicator if `CheckConfig::enabled` is set, and otherwise null.
  GuardedLink* guard = nullptr;
};

/// Gathers every rank's trace on rank 0. All ranks must call this together.
std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport);

/// The main loop of every rank except 0. Loads the shard, sends its warnings to rank 0, and serves
/// commands until `end`. An error is raised on the transport instead of being thrown.
void follow_orders(RankSetup setup) noexcept;

}  // namespace shardfit
