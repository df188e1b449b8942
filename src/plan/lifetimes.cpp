#include "plan/lifetimes.h"

#include <algorithm>

namespace shardfit {

std::vector<const Step*> last_uses(const Description& model) {
  std::vector<const Step*> last(model.values.size());
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      last[step.output] = &step;
      const bool repeats = model.values[step.output].rows == RowKind::logits;
      for (const ValueId input : step.inputs) last[input] = repeats ? nullptr : &step;
    }
  }
  return last;
}

void FirstFit::place(ValueId value) {
  uint64_t offset = 0;
  auto next = live_.begin();
  for (; next != live_.end() && offset + bytes_[value] > offsets_[*next]; ++next) {
    offset = offsets_[*next] + bytes_[*next];
  }
  offsets_[value] = offset;
  live_.insert(next, value);
}

std::vector<uint64_t> assign_offsets(const Description& model, const std::vector<uint64_t>& bytes) {
  const std::vector<const Step*> last = last_uses(model);
  FirstFit memory(bytes);
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      memory.place(step.output);
      for (const ValueId input : step.inputs) {
        if (last[input] == &step) memory.release(input);
      }
    }
  }
  return memory.offsets();
}

}  // namespace shardfit
