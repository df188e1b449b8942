// The transport for ranks that are threads of one process.
#pragma once

#include <memory>
#include <vector>

#include "distributed/transport.h"

namespace shardfit {

std::vector<std::shared_ptr<Transport>> connect_threads(int ranks);

}  // namespace shardfit
