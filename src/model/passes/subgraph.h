// Extracts some nodes of a graph as a graph of their own, which runs like any other.
#pragma once

#include <span>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// A subgraph has only the parameters and activations that its nodes use. If each kept the whole
/// model's, processing all subgraphs would take quadratic time in the number of layers.
struct ExtractedGraph {
  Graph graph;
  // For each parameter, activation and unit of `graph`, its index in the whole model.
  std::vector<ParameterId> parameter_origins;
  std::vector<ActivationId> activation_origins;
  std::vector<int> unit_origins;
};

/// `nodes` must point to nodes of `model`, in execution order. `inputs` and `outputs` are
/// activations of `model`.
ExtractedGraph extract_subgraph(const Graph& model, std::span<const Node* const> nodes,
                                std::span<const ActivationId> inputs,
                                std::span<const ActivationId> outputs);

}  // namespace shardfit
