#include "calibrate/leg_model.h"

#include <algorithm>

namespace shardfit {
namespace {

/// Replaces `id` with its index in `original_ids`, appending it first if it is new.
void renumber(int& id, std::vector<int>& origins) {
  const auto place = std::ranges::find(origins, id) - origins.begin();
  if (place == std::ssize(origins)) origins.push_back(id);
  id = static_cast<int>(place);
}

void renumber(Node& step, std::vector<ParameterId>& parameters, std::vector<ActivationId>& values) {
  for (ActivationId& input : step.inputs) renumber(input, values);
  renumber(step.output, values);
  for (ParameterId& id : step.parameters) renumber(id, parameters);
  if (auto* experts = std::get_if<node::MoeFfn>(&step.kind)) {
    for (node::MoeFfn::Projection& projection : experts->projections) {
      renumber(projection.weight, parameters);
      if (projection.bias) renumber(*projection.bias, parameters);
    }
  }
}

}  // namespace

LegModel model_of(const Graph& model, const Leg& leg) {
  Graph part{model.config, {}, {}, model.states, {PlacementUnit()}};
  for (const ActivationId input : leg.inputs)
    part.units.back().nodes.push_back({node::Receive{}, {}, {}, input});
  part.units.emplace_back();
  for (const Node* step : leg.steps) {
    if (step->is<node::MoeFfn>()) part.units.emplace_back();
    part.units.back().nodes.push_back(*step);
  }

  std::vector<ParameterId> parameters;
  std::vector<ActivationId> values;
  for (PlacementUnit& unit : part.units) {
    for (Node& step : unit.nodes) renumber(step, parameters, values);
  }
  for (const ActivationId id : values) part.activations.push_back(model.activations[id]);
  // `parameters` grows during the loop, because fake-quant rules refer to their scales.
  while (part.parameters.size() < parameters.size()) {
    Parameter& kept =
        part.parameters.emplace_back(model.parameters[parameters[part.parameters.size()]]);
    if (!kept.input_quant) continue;
    for (ParameterId& id : kept.input_quant->parameters) renumber(id, parameters);
  }

  for (ActivationId output : leg.outputs) {
    renumber(output, values);
    part.units.back().nodes.push_back(
        {node::Send{}, {output}, {}, static_cast<ActivationId>(part.activations.size())});
    part.activations.emplace_back();
  }
  return {std::move(part), std::move(parameters)};
}

}  // namespace shardfit
