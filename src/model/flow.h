// Queries on a graph: which activations cross between placement units, and which parameters nodes
// use.

#pragma once

#include <span>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Returns, for each unit, the activations of earlier units that this unit or a later unit reads,
/// oldest first. They are transferred with the hidden state to wherever the unit runs.
std::vector<std::vector<ValueId>> carried_values(const Description& model);

/// Returns each parameter once, in order of first use.
std::vector<ParameterId> parameters_of(std::span<const Step> steps);

/// The weights of `stored_nodes` are kept where the unit is stored. The weights of
/// `nodes_after_experts` are kept where the unit runs.
inline std::span<const Step> stored_steps(const Unit& unit) {
  return std::span(unit.steps).first(unit.is_experts() ? 1 : unit.steps.size());
}
inline std::span<const Step> steps_after_experts(const Unit& unit) {
  return std::span(unit.steps).subspan(stored_steps(unit).size());
}

/// Returns the index of the first unit of each layer, and then that of the final norm.
std::vector<int> layer_starts(const Description& model);

}  // namespace shardfit
