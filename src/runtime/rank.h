#pragma once

#include <memory>

#include "runtime/executor.h"
#include "runtime/guard/guarded_link.h"

namespace shardfit {

/// What rank 0 tells all ranks to do next. It alone knows the sequences, samples and prints.
struct Order {
  enum class Kind { forward, logits, trace, scan_weights, disk_bytes, end };

  Kind kind = Kind::end;
  int64_t output = 0;
  int64_t tokens = 0;  ///< For the `Interposer` of another process.
};

/// What a rank needs to load its part.
struct RankSetup {
  const TeamPlacement& placed;
  std::shared_ptr<Transport> transport;
  Rig rig;
  std::vector<File> shards;
};

/// One rank's shard, loaded.
struct Rank {
  /// All ranks must call it together. The setup's transport must outlive the result.
  static Rank load(RankSetup setup, const Reporter& reporter);
  /// All ranks call it together, once they have delivered their logits.
  void check() const {
    if (guard != nullptr) guard->check();
  }

  std::unique_ptr<Executor> executor;
  GuardedLink* guard = nullptr;  ///< The executor's link, under `Precautions::checks`.
};

/// All ranks call it together. Rank 0 gets the traces of all.
std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport);

/// For every rank but 0: loads, sends its warnings, and obeys orders up to the last. An error is
/// raised on the transport, and not thrown.
void follow_orders(RankSetup setup) noexcept;

}  // namespace shardfit
