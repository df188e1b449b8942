// A `Communicator` wrapper that detects corrupted transfers between ranks.
#pragma once

#include "runtime/env.h"

namespace shardfit {

/// Tests the links with patterns, and returns a wrapper that takes a checksum of all data for
/// `verify`. All ranks must call this together. The rank that finds a fault throws the FaultError.
std::unique_ptr<Communicator> make_checked_communicator(std::unique_ptr<Communicator> communicator,
                                                        const RankContext& context);

}  // namespace shardfit
