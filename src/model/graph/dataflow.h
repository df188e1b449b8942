// Queries on a graph: which activations cross between placement units, and which parameters nodes
// use.

#pragma once

#include <span>
#include <vector>

#include "model/graph/graph.h"

namespace shardfit {

/// Returns the activations that are live at the start of each unit, oldest first. An activation is
/// live if an earlier unit wrote it, and this or a later unit reads it. Live activations are copied
/// with the hidden state to the device that runs the unit.
std::vector<std::vector<ActivationId>> live_in_activations(const Graph& model);

/// Returns each parameter once, in order of first use.
std::vector<ParameterId> parameters_of(std::span<const Node> nodes);

/// These two functions divide a unit's nodes. The weights of `stored_nodes` can be offloaded. The
/// weights of `nodes_after_experts` always stay on the device that runs the unit.
inline std::span<const Node> stored_nodes(const PlacementUnit& unit) {
  if (unit.trains_experts) return {};
  return std::span(unit.nodes).first(unit.is_experts() ? 1 : unit.nodes.size());
}
inline std::span<const Node> nodes_after_experts(const PlacementUnit& unit) {
  return std::span(unit.nodes).subspan(stored_nodes(unit).size());
}

/// Returns the index of each layer's first unit. One more entry at the end is the final norm's
/// unit.
std::vector<int> layer_starts(const Graph& model);

}  // namespace shardfit
