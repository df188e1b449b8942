#include "model/graph/dataflow.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"

namespace shardfit {

std::vector<std::vector<ActivationId>> live_in_activations(const Graph& model) {
  std::vector<std::vector<ActivationId>> live_in(model.units.size());
  std::vector<ActivationId> needed;
  for (int unit = model.lm_head(); unit >= 0; --unit) {
    const std::vector<Node>& nodes = model.units[unit].nodes;
    for (const Node& node : nodes) std::ranges::copy(node.inputs, std::back_inserter(needed));
    for (const Node& node : nodes) std::erase(needed, node.output);
    std::ranges::sort(needed);
    needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
    live_in[unit] = needed;
  }
  return live_in;
}

void Graph::add_output(std::string_view name) {
  for (const PlacementUnit& unit : units) {
    for (const Node& node : unit.nodes) {
      if (activations[node.output].name == name) return outputs.push_back(node.output);
    }
  }
  fail<Error>("the graph computes no activation named {}", name);
}

std::vector<ParameterId> parameters_of(std::span<const Node> nodes) {
  std::vector<ParameterId> ids;
  std::unordered_set<ParameterId> seen;
  for (const Node& node : nodes) {
    std::ranges::copy_if(node.parameters, std::back_inserter(ids),
                         [&](ParameterId id) { return seen.insert(id).second; });
  }
  return ids;
}

std::vector<int> layer_starts(const Graph& model) {
  std::vector<int> starts;
  for (int index = 0; index < model.lm_head(); ++index) {
    const PlacementUnit& unit = model.units[index];
    if (!unit.is_embedding() && !unit.precedes_blocks && !unit.is_experts())
      starts.push_back(index);
  }
  return starts;
}

}  // namespace shardfit
