#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace shardfit {

struct AvailableMemory {
  uint64_t bytes = 0;
  std::string source;  ///< Which limit gave the figure, in words.
};

/// What this process may still take: the least of the host's available memory and the room under
/// each cgroup limit (v1 or v2) above it. Reclaimable page cache counts as free.
/// `root` holds `proc` and `sys`.
AvailableMemory available_memory(const std::filesystem::path& root = "/");

/// The tightest cgroup CPU quota in whole cores, if there is one.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardfit
