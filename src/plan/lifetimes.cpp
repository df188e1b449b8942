#include "plan/lifetimes.h"

#include <algorithm>
#include <map>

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
  std::map<uint64_t, uint64_t> live;  // From each live value's offset to its end.
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      uint64_t offset = 0;
      for (const auto& [begin, end] : live) {
        if (offset + bytes[step.output] <= begin) break;
        offset = end;
      }
      offsets[step.output] = offset;
      live[offset] = offset + bytes[step.output];
      for (const ValueId input : step.inputs) {
        if (last[input] == &step) live.erase(offsets[input]);
      }
    }
  }
  return offsets;
}

}  // namespace shardfit
