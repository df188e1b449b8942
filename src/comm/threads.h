#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"

namespace shardfit {

/// The transports of ranks that are threads of this process.
std::vector<std::shared_ptr<Transport>> connect_threads(int ranks);

}  // namespace shardfit
