#include "calibrate/legs.h"

#include <algorithm>

#include "model/flow.h"

namespace shardfit {
namespace {

using Steps = std::span<const Step* const>;

int64_t readers_of(ValueId value, Steps steps) {
  return std::ranges::count_if(
      steps, [&](const Step* step) { return std::ranges::count(step->inputs, value) > 0; });
}

/// Returns the leading linear nodes that share one input, or the leading MoE node.
Steps layers_at(Steps steps) {
  if (!steps.front()->is_layer()) {
    return steps.first(std::holds_alternative<step::Experts>(steps.front()->kind) ? 1 : 0);
  }
  const auto reads_another = [&](const Step* step) {
    return !step->is_layer() || step->inputs.front() != steps.front()->inputs.front();
  };
  return {steps.begin(), std::ranges::find_if(steps, reads_another)};
}

void connect(Leg& leg, Steps later, std::span<const ValueId> passed_on) {
  const auto is_needed = [&](ValueId value) {
    return readers_of(value, later) > 0 || std::ranges::count(passed_on, value) > 0;
  };
  for (const Step* step : leg.steps) {
    for (const ValueId input : step->inputs) {
      if (std::ranges::count(leg.steps, input, &Step::output) > 0 ||
          std::ranges::count(leg.inputs, input) > 0)
        continue;
      leg.inputs.push_back(input);
      if (!is_needed(input)) leg.spent.push_back(input);
    }
    if (is_needed(step->output)) leg.outputs.push_back(step->output);
  }
}

}  // namespace

std::vector<Leg> legs_of(const Description& model, Range units, std::span<const ValueId> passed_on,
                         const std::function<bool(const Leg&)>& stops_at) {
  std::vector<const Step*> all;
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (const Step& step : model.units[unit].steps) {
      if (!step.is<step::Embed>()) all.push_back(&step);
    }
  }
  std::vector<Leg> legs(1);
  for (Steps left = all; !left.empty();) {
    const Steps layers = layers_at(left);
    if (!layers.empty()) {
      Leg leg{.steps = legs.back().steps, .layers = {layers.begin(), layers.end()}};
      const ValueId input = layers.front()->inputs.front();
      const auto producer = std::ranges::find(all, input, &Step::output);
      if (producer != all.end() && readers_of(input, all) == std::ssize(layers))
        leg.producer = *producer;
      if (stops_at(leg)) {
        connect(legs.back() = std::move(leg), left, passed_on);
        legs.emplace_back();
      }
    }
    const size_t count = std::max<size_t>(layers.size(), 1);
    legs.back().steps.insert(legs.back().steps.end(), left.begin(), left.begin() + count);
    left = left.subspan(count);
  }
  connect(legs.back(), {}, passed_on);
  return legs;
}

std::vector<Range> blocks_of(const Description& model) {
  const std::vector<int> starts = layer_starts(model);
  std::vector<Range> blocks(starts.size() - 1);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = {i == 0 ? 0 : starts[i], starts[i + 1]};
  return blocks;
}

int64_t widest_handover(const Description& model) {
  const std::vector<std::vector<ValueId>> carried = carried_values(model);
  int64_t widest = 0;
  for (const Range units : blocks_of(model)) {
    int64_t width = 0;
    for (const ValueId value : carried[units.end]) width += model.values[value].width;
    widest = std::max(widest, width);
  }
  return widest;
}

std::vector<const Step*> lookups_of(const Description& model) {
  std::vector<const Step*> lookups;
  for (const Unit& unit : model.units) {
    if (unit.is_table()) lookups.push_back(&unit.steps.front());
  }
  return lookups;
}

std::vector<ParameterId> matrices_of(Steps layers) {
  std::vector<ParameterId> ids;
  for (const Step* layer : layers) {
    if (const auto* experts = std::get_if<step::Experts>(&layer->kind)) {
      for (const auto& projection : experts->projections) ids.push_back(projection.weight);
    } else {
      ids.push_back(layer->parameters.front());
    }
  }
  return ids;
}

}  // namespace shardfit
