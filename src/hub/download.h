// Resumable, verified download of one file into the cache, like `hf_hub_download`.
#pragma once

#include <cstdint>
#include <string>

#include "hub/cache.h"
#include "hub/client.h"
#include "shardfit/reporter.h"

namespace shardfit::hub {

/// Downloads the file that `info` describes into its snapshot. The file appears there only when it
/// is complete and verified. Resumes an earlier partial download, and waits if another process is
/// downloading the same file. A file above `limit` bytes is an InputError.
void download(Client& client, const Cache& cache, const std::string& file, const FileMetadata& info,
              uint64_t limit, const Reporter& reporter);

}  // namespace shardfit::hub
