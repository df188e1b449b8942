#pragma once

#include <cstdint>
#include <string>

#include "hub/cache.h"
#include "hub/client.h"
#include "shardfit/reporter.h"

namespace shardfit::hub {

/// Brings the file that `info` describes into its snapshot, where it appears whole and verified or
/// not at all. It goes on from what an earlier run left, and waits for a run that is at it now.
void download(Client& client, const Cache& cache, const std::string& file, const FileInfo& info,
              uint64_t limit, const Reporter& reporter);

}  // namespace shardfit::hub
