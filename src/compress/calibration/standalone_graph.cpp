#include "compress/calibration/standalone_graph.h"

#include <algorithm>

namespace shardfit {
namespace {

/// Replaces `id` with its index in `original_ids`, appending it first if it is new.
void renumber(int& id, std::vector<int>& original_ids) {
  const auto place = std::ranges::find(original_ids, id) - original_ids.begin();
  if (place == std::ssize(original_ids)) original_ids.push_back(id);
  id = static_cast<int>(place);
}

void renumber(Node& node, std::vector<ParameterId>& parameters,
              std::vector<ActivationId>& activations) {
  for (ActivationId& input : node.inputs) renumber(input, activations);
  renumber(node.output, activations);
  for (ParameterId& id : node.parameters) renumber(id, parameters);
  if (auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
    for (node::MoeFfn::Projection& projection : experts->projections) {
      renumber(projection.weight, parameters);
      if (projection.bias) renumber(*projection.bias, parameters);
    }
  }
}

}  // namespace

StandaloneGraph make_standalone_graph(const Graph& model, const Subgraph& subgraph) {
  Graph graph{model.config, {}, {}, model.states, {PlacementUnit()}};
  for (const ActivationId input : subgraph.inputs)
    graph.units.back().nodes.push_back({node::Receive{}, {}, {}, input});
  graph.units.emplace_back();
  for (const Node* node : subgraph.nodes) {
    if (node->is<node::MoeFfn>()) graph.units.emplace_back();
    graph.units.back().nodes.push_back(*node);
  }

  std::vector<ParameterId> parameters;
  std::vector<ActivationId> activations;
  for (PlacementUnit& unit : graph.units) {
    for (Node& node : unit.nodes) renumber(node, parameters, activations);
  }
  for (const ActivationId id : activations) graph.activations.push_back(model.activations[id]);
  // `parameters` grows during the loop, because fake-quant rules refer to their scales.
  while (graph.parameters.size() < parameters.size()) {
    Parameter& copied =
        graph.parameters.emplace_back(model.parameters[parameters[graph.parameters.size()]]);
    if (!copied.input_quant) continue;
    for (ParameterId& id : copied.input_quant->parameters) renumber(id, parameters);
  }

  for (ActivationId output : subgraph.outputs) {
    renumber(output, activations);
    graph.units.back().nodes.push_back(
        {node::Send{}, {output}, {}, static_cast<ActivationId>(graph.activations.size())});
    graph.activations.emplace_back();
  }
  return {std::move(graph), std::move(parameters)};
}

}  // namespace shardfit
