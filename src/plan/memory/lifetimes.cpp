#include "plan/memory/lifetimes.h"

namespace shardfit {

std::vector<const Node*> last_uses(const Graph& model) {
  std::vector<const Node*> last(model.activations.size());
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) {
      last[node.output] = &node;
      const bool repeats = model.activations[node.output].rows == RowKind::logits;
      for (const ActivationId input : node.inputs) last[input] = repeats ? nullptr : &node;
    }
  }
  return last;
}

void FirstFit::place(ActivationId activation) {
  uint64_t offset = 0;
  auto next = live_.begin();
  for (; next != live_.end() && offset + bytes_[activation] > offsets_[*next]; ++next) {
    offset = offsets_[*next] + bytes_[*next];
  }
  offsets_[activation] = offset;
  live_.insert(next, activation);
}

std::vector<uint64_t> assign_offsets(const Graph& model, const std::vector<uint64_t>& bytes) {
  const std::vector<const Node*> last = last_uses(model);
  FirstFit allocator(bytes);
  for (const ActivationId input : model.inputs) allocator.place(input);
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) {
      allocator.place(node.output);
      for (const ActivationId input : node.inputs) {
        if (last[input] == &node) allocator.release(input);
      }
    }
  }
  return allocator.offsets();
}

}  // namespace shardfit
