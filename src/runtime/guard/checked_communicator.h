// A `Communicator` wrapper that detects corrupted transfers between ranks.
#pragma once

#include "runtime/env.h"

namespace shardfit {

/// Sends test patterns between the ranks, and returns a wrapper that takes a checksum of every
/// transfer. The wrapper's `verify` compares the checksums. All ranks must call this together. The
/// rank that finds a fault throws the FaultError.
std::unique_ptr<Communicator> make_checked_communicator(std::unique_ptr<Communicator> communicator,
                                                        const RankContext& context);

}  // namespace shardfit
