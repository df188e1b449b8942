// Queries on a graph: which activations cross between placement units, and which parameters nodes
// use.

#pragma once

#include <span>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Returns, for each unit, the activations of earlier units that this unit or a later unit reads,
/// oldest first. They are transferred with the hidden state to wherever the unit runs.
std::vector<std::vector<ActivationId>> live_in_activations(const Graph& model);

/// Returns each parameter once, in order of first use.
std::vector<ParameterId> parameters_of(std::span<const Node> nodes);

/// The weights of `stored_nodes` are kept where the unit is stored. The weights of
/// `nodes_after_experts` are kept where the unit runs.
inline std::span<const Node> stored_nodes(const PlacementUnit& unit) {
  if (unit.trains_experts) return {};
  return std::span(unit.nodes).first(unit.is_experts() ? 1 : unit.nodes.size());
}
inline std::span<const Node> nodes_after_experts(const PlacementUnit& unit) {
  return std::span(unit.nodes).subspan(stored_nodes(unit).size());
}

/// Returns the index of the first unit of each layer, and then that of the final norm.
std::vector<int> layer_starts(const Graph& model);

}  // namespace shardfit
