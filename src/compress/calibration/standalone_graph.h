// Turns a subgraph into a graph of its own, which can be planned and lowered like a whole model.
#pragma once

#include <vector>

#include "compress/calibration/subgraph.h"

namespace shardfit {

/// A subgraph that receives its inputs and sends its outputs like a pipeline-parallel rank. It
/// holds only the subgraph's parameters and activations. Otherwise calibration would take time
/// quadratic in the number of layers.
struct StandaloneGraph {
  Graph graph;
  std::vector<ParameterId> original_ids;  ///< Each parameter's id in the full model.
};

StandaloneGraph make_standalone_graph(const Graph& model, const Subgraph& subgraph);

}  // namespace shardfit
