// Appends nodes and layer states to a graph, for the code that builds or rewrites one.

#pragma once

#include <utility>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Adds `output` to the graph, and appends `node` to `nodes` as the node that computes it.
inline ActivationId append_node(Graph& graph, std::vector<Node>& nodes, Node node,
                                Activation output) {
  node.output = static_cast<ActivationId>(graph.activations.size());
  graph.activations.push_back(std::move(output));
  return nodes.emplace_back(std::move(node)).output;
}

/// Appends `node` to the last unit.
inline ActivationId append_node(Graph& graph, Node node, Activation output) {
  return append_node(graph, graph.units.back().nodes, std::move(node), std::move(output));
}

inline int append_state(Graph& graph, LayerState state) {
  graph.states.push_back(std::move(state));
  return static_cast<int>(graph.states.size()) - 1;
}

}  // namespace shardfit
