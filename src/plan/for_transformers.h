#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/search.h"

// What a device map must respect that shardfit itself need not. transformers runs all that lies on
// the host or the disk on the GPU with the lowest number, and moves activations only as they
// enter a module that has a key.

namespace shardfit {

/// As `search`, but it leaves the first GPU room to run what is offloaded, and says so in `notes`.
std::optional<Placement> search_for_transformers(const Problem& problem,
                                                 std::vector<std::string>& notes);

}  // namespace shardfit
