// Builds a generic graph, with which a checkpoint of an unsupported architecture can be planned.

#pragma once

#include <string>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// A model that can be planned but not run. Its nodes are placeholders that hold exactly the stored
/// bytes, and that give an estimate of activation memory and time.
struct GenericGraph {
  /// If the checkpoint lacks an embedding, final norm or LM head, that unit has no name and no
  /// bytes.
  Graph model;
  /// Sentences for the report, in the form that `Plan` uses.
  std::vector<std::string> estimated;
  std::vector<std::string> unknown;
};

/// Builds the graph of any architecture from its config and from its tensors' names and shapes.
GenericGraph build_generic_graph(const JsonField& config, const Checkpoint& checkpoint);

}  // namespace shardfit
