#include "model/passes/subgraph.h"

#include <algorithm>

namespace shardfit {
namespace {

/// Returns the index of `id` in `origins`, and appends `id` if it is not there yet.
int renumbered(int id, std::vector<int>& origins) {
  const auto index = std::ranges::find(origins, id) - origins.begin();
  if (index == std::ssize(origins)) origins.push_back(id);
  return static_cast<int>(index);
}

Node renumbered(Node node, ExtractedGraph& part) {
  for (ActivationId& input : node.inputs) input = renumbered(input, part.activation_origins);
  node.output = renumbered(node.output, part.activation_origins);
  for (ParameterId& id : node.parameters) id = renumbered(id, part.parameter_origins);
  if (auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
    for (node::MoeFfn::Projection& projection : experts->projections) {
      projection.weight = renumbered(projection.weight, part.parameter_origins);
      if (projection.bias) projection.bias = renumbered(*projection.bias, part.parameter_origins);
    }
  }
  return node;
}

}  // namespace

ExtractedGraph extract_subgraph(const Graph& model, std::span<const Node* const> nodes,
                                std::span<const ActivationId> inputs,
                                std::span<const ActivationId> outputs) {
  ExtractedGraph part{{.config = model.config, .states = model.states}};
  Graph& graph = part.graph;
  for (int unit = 0; unit <= model.lm_head() && !nodes.empty(); ++unit) {
    PlacementUnit kept{model.units[unit].module};
    for (const Node& node : model.units[unit].nodes) {
      if (nodes.empty() || nodes.front() != &node) continue;
      kept.nodes.push_back(renumbered(node, part));
      nodes = nodes.subspan(1);
    }
    if (kept.nodes.empty()) continue;
    graph.units.push_back(std::move(kept));
    part.unit_origins.push_back(unit);
  }
  for (const ActivationId id : inputs)
    graph.inputs.push_back(renumbered(id, part.activation_origins));
  for (const ActivationId id : outputs)
    graph.outputs.push_back(renumbered(id, part.activation_origins));
  for (const ActivationId id : part.activation_origins)
    graph.activations.push_back(model.activations[id]);
  // The list grows during the loop, by the static scales of quantized inputs.
  while (graph.parameters.size() < part.parameter_origins.size()) {
    Parameter& kept = graph.parameters.emplace_back(
        model.parameters[part.parameter_origins[graph.parameters.size()]]);
    if (!kept.input_quant) continue;
    for (ParameterId& id : kept.input_quant->parameters)
      id = renumbered(id, part.parameter_origins);
  }
  return part;
}

}  // namespace shardfit
