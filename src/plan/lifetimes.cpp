#include "plan/lifetimes.h"

#include <algorithm>

namespace shardfit {

std::vector<const Node*> last_uses(const Graph& model) {
  std::vector<const Node*> last(model.activations.size());
  for (const PlacementUnit& unit : model.units) {
    for (const Node& step : unit.nodes) {
      last[step.output] = &step;
      const bool repeats = model.activations[step.output].rows == RowKind::logits;
      for (const ActivationId input : step.inputs) last[input] = repeats ? nullptr : &step;
    }
  }
  return last;
}

void FirstFit::place(ActivationId value) {
  uint64_t offset = 0;
  auto next = live_.begin();
  for (; next != live_.end() && offset + bytes_[value] > offsets_[*next]; ++next) {
    offset = offsets_[*next] + bytes_[*next];
  }
  offsets_[value] = offset;
  live_.insert(next, value);
}

std::vector<uint64_t> assign_offsets(const Graph& model, const std::vector<uint64_t>& bytes) {
  const std::vector<const Node*> last = last_uses(model);
  FirstFit memory(bytes);
  for (const PlacementUnit& unit : model.units) {
    for (const Node& step : unit.nodes) {
      memory.place(step.output);
      for (const ActivationId input : step.inputs) {
        if (last[input] == &step) memory.release(input);
      }
    }
  }
  return memory.offsets();
}

}  // namespace shardfit
