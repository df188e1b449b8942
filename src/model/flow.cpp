#include "model/flow.h"

#include <algorithm>
#include <unordered_set>

namespace shardfit {

std::vector<std::vector<ValueId>> carried_values(const Description& model) {
  std::vector<std::vector<ValueId>> carried(model.units.size());
  std::vector<ValueId> needed;
  for (int unit = model.head(); unit >= 0; --unit) {
    const std::vector<Step>& steps = model.units[unit].steps;
    for (const Step& step : steps) std::ranges::copy(step.inputs, std::back_inserter(needed));
    for (const Step& step : steps) std::erase(needed, step.output);
    std::ranges::sort(needed);
    needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
    carried[unit] = needed;
  }
  return carried;
}

std::vector<ParameterId> parameters_of(std::span<const Step> steps) {
  std::vector<ParameterId> ids;
  std::unordered_set<ParameterId> seen;
  for (const Step& step : steps) {
    std::ranges::copy_if(step.parameters, std::back_inserter(ids),
                         [&](ParameterId id) { return seen.insert(id).second; });
  }
  return ids;
}

std::vector<int> layer_starts(const Description& model) {
  std::vector<int> starts;
  for (int index = 0; index < model.head(); ++index) {
    const Unit& unit = model.units[index];
    if (!unit.is_table() && !unit.feeds_blocks && !unit.is_experts()) starts.push_back(index);
  }
  return starts;
}

}  // namespace shardfit
