#include "plan/lifetimes.h"

#include <algorithm>

namespace shardfit {

std::vector<const Step*> last_uses(const Description& model) {
  std::vector<const Step*> last(model.values.size());
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      last[step.output] = &step;
      const bool repeats = model.values[step.output].rows == Rows::logits;
      for (const ValueId input : step.inputs) last[input] = repeats ? nullptr : &step;
    }
  }
  return last;
}

std::vector<ValueId> carried_values(const Unit& unit) {
  std::vector<ValueId> carried;
  for (const Step& step : unit.steps) {
    for (const ValueId input : step.inputs) {
      if (std::ranges::count(unit.steps, input, &Step::output) == 0 &&
          std::ranges::count(carried, input) == 0) {
        carried.push_back(input);
      }
    }
  }
  return carried;
}

std::vector<uint64_t> assign_offsets(const Description& model, const std::vector<uint64_t>& bytes) {
  const std::vector<const Step*> last = last_uses(model);
  std::vector<uint64_t> offsets(model.values.size());
  std::vector<ValueId> live;  // In the order of their offsets.
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      uint64_t offset = 0;
      auto next = live.begin();
      for (; next != live.end() && offset + bytes[step.output] > offsets[*next]; ++next) {
        offset = offsets[*next] + bytes[*next];
      }
      offsets[step.output] = offset;
      live.insert(next, step.output);
      for (const ValueId input : step.inputs) {
        if (last[input] == &step) std::erase(live, input);
      }
    }
  }
  return offsets;
}

}  // namespace shardfit
