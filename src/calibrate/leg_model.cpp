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

void renumber(Step& step, std::vector<ParameterId>& parameters, std::vector<ValueId>& values) {
  for (ValueId& input : step.inputs) renumber(input, values);
  renumber(step.output, values);
  for (ParameterId& id : step.parameters) renumber(id, parameters);
  if (auto* experts = std::get_if<step::Experts>(&step.kind)) {
    for (step::Experts::Projection& projection : experts->projections) {
      renumber(projection.weight, parameters);
      if (projection.bias) renumber(*projection.bias, parameters);
    }
  }
}

}  // namespace

LegModel model_of(const Description& model, const Leg& leg) {
  Description part{model.spec, {}, {}, model.states, {Unit()}};
  for (const ValueId input : leg.inputs)
    part.units.back().steps.push_back({step::Receive{}, {}, {}, input});
  part.units.emplace_back();
  for (const Step* step : leg.steps) {
    if (step->is<step::Experts>()) part.units.emplace_back();
    part.units.back().steps.push_back(*step);
  }

  std::vector<ParameterId> parameters;
  std::vector<ValueId> values;
  for (Unit& unit : part.units) {
    for (Step& step : unit.steps) renumber(step, parameters, values);
  }
  for (const ValueId id : values) part.values.push_back(model.values[id]);
  // `parameters` grows during the loop, because fake-quant rules refer to their scales.
  while (part.parameters.size() < parameters.size()) {
    Parameter& kept =
        part.parameters.emplace_back(model.parameters[parameters[part.parameters.size()]]);
    if (!kept.input) continue;
    for (ParameterId& id : kept.input->parameters) renumber(id, parameters);
  }

  for (ValueId output : leg.outputs) {
    renumber(output, values);
    part.units.back().steps.push_back(
        {step::Send{}, {output}, {}, static_cast<ValueId>(part.values.size())});
    part.values.emplace_back();
  }
  return {std::move(part), std::move(parameters)};
}

}  // namespace shardfit
