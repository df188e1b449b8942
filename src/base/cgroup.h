// Reads the memory and CPU limits that Linux cgroups put on this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace shardfit {

struct AvailableMemory {
  uint64_t bytes = 0;
  std::string source;  ///< Describes the limit that `bytes` comes from, for messages.
};

/// Returns the memory that this process can still allocate. That is the minimum of the host's
/// available memory and the headroom under each enclosing cgroup limit (v1 or v2). Reclaimable page
/// cache counts as free. `root` is the directory that contains `proc` and `sys`.
AvailableMemory available_memory(const std::filesystem::path& root = "/");

/// Returns the tightest cgroup CPU quota in whole cores, if there is a quota.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardfit
