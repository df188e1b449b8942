// Plans a device map that transformers can run, which has limits that shardfit does not have.
// transformers runs all CPU- and disk-offloaded modules on the lowest-numbered GPU. It also moves
// activations only when they enter a module that has a key in the map.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/search/search.h"

namespace shardfit {

/// Works like `search`, but leaves room on the first GPU to run the offloaded modules. Explains the
/// reserved room in `notes`.
std::optional<Placement> search_for_transformers(const PlacementProblem& problem,
                                                 std::vector<std::string>& notes);

}  // namespace shardfit
