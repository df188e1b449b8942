// Builds a placeholder graph, so that the planner can place an unsupported architecture.

#pragma once

#include <string>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// A model that can be planned but not run. Its nodes are placeholders. Their weights have exactly
/// the checkpoint's sizes, but their activation memory and time are estimates.
struct GenericGraph {
  /// If the checkpoint lacks an embedding, final norm or LM head, that unit has no name and no
  /// bytes.
  Graph model;
  /// Messages for `Plan::estimated` and `Plan::unknown`.
  std::vector<std::string> estimated;
  std::vector<std::string> unknown;
};

/// Builds the graph of any architecture from its config and from its tensors' names and shapes.
GenericGraph build_generic_graph(const JsonField& config, const Checkpoint& checkpoint);

}  // namespace shardfit
