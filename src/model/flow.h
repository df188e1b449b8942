#pragma once

#include <span>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// For each unit, the values of earlier ones that it or a later one reads, oldest first. They
/// travel with the hidden state wherever the next unit runs.
std::vector<std::vector<ValueId>> carried_values(const Description& model);

/// Each once, in the order of their first use.
std::vector<ParameterId> parameters_of(std::span<const Step> steps);

/// The steps whose weights lie where the unit is stored, and those whose weights lie where it runs.
inline std::span<const Step> stored_steps(const Unit& unit) {
  return std::span(unit.steps).first(unit.is_experts() ? 1 : unit.steps.size());
}
inline std::span<const Step> steps_after_experts(const Unit& unit) {
  return std::span(unit.steps).subspan(stored_steps(unit).size());
}

/// The first unit of each layer, and then the final norm.
std::vector<int> layer_starts(const Description& model);

}  // namespace shardfit
