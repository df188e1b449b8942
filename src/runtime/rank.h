#pragma once

#include <memory>

#include "device/cpu/kernels.h"
#include "plan/team.h"
#include "runtime/executor.h"

namespace shardfit {

/// What rank 0 tells all ranks to do next. It alone knows the sequences, samples and prints.
struct Order {
  enum class Kind { forward, logits, scan_weights, disk_bytes, end };

  Kind kind = Kind::end;
  int64_t output = 0;
};

/// What a rank needs to load its part.
struct RankSetup {
  const TeamPlacement& placed;
  std::shared_ptr<Transport> transport;
  const cpu::Kernels& kernels;
  std::vector<File> shards;
};

/// Loads this rank's shard. All ranks must call it together.
std::unique_ptr<Executor> load_rank(RankSetup setup, const Reporter& reporter);

/// For every rank but 0: loads, sends its warnings, and obeys orders up to the last. An error is
/// raised on the transport, and not thrown.
void follow_orders(RankSetup setup) noexcept;

}  // namespace shardfit
