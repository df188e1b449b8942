#include "calibrate/legs.h"

#include <algorithm>

#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

using Steps = std::span<const Node* const>;

int64_t readers_of(ActivationId value, Steps steps) {
  return std::ranges::count_if(
      steps, [&](const Node* step) { return std::ranges::count(step->inputs, value) > 0; });
}

/// Returns the leading linear nodes that share one input, or the leading MoE node.
Steps layers_at(Steps steps) {
  if (!steps.front()->is_linear_module()) {
    return steps.first(std::holds_alternative<node::MoeFfn>(steps.front()->kind) ? 1 : 0);
  }
  const auto reads_another = [&](const Node* step) {
    return !step->is_linear_module() || step->inputs.front() != steps.front()->inputs.front();
  };
  return {steps.begin(), std::ranges::find_if(steps, reads_another)};
}

void connect(Leg& leg, Steps later, std::span<const ActivationId> passed_on) {
  const auto is_needed = [&](ActivationId value) {
    return readers_of(value, later) > 0 || std::ranges::count(passed_on, value) > 0;
  };
  for (const Node* step : leg.steps) {
    for (const ActivationId input : step->inputs) {
      if (std::ranges::count(leg.steps, input, &Node::output) > 0 ||
          std::ranges::count(leg.inputs, input) > 0)
        continue;
      leg.inputs.push_back(input);
      if (!is_needed(input)) leg.spent.push_back(input);
    }
    if (is_needed(step->output)) leg.outputs.push_back(step->output);
  }
}

}  // namespace

std::vector<Leg> legs_of(const Graph& model, Range units, std::span<const ActivationId> passed_on,
                         const std::function<bool(const Leg&)>& stops_at) {
  std::vector<const Node*> all;
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (const Node& step : model.units[unit].nodes) {
      if (!step.is<node::Embedding>()) all.push_back(&step);
    }
  }
  std::vector<Leg> legs(1);
  for (Steps left = all; !left.empty();) {
    const Steps layers = layers_at(left);
    if (!layers.empty()) {
      Leg leg{.steps = legs.back().steps, .layers = {layers.begin(), layers.end()}};
      const ActivationId input = layers.front()->inputs.front();
      const auto producer = std::ranges::find(all, input, &Node::output);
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

std::vector<Range> blocks_of(const Graph& model) {
  const std::vector<int> starts = layer_starts(model);
  std::vector<Range> blocks(starts.size() - 1);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = {i == 0 ? 0 : starts[i], starts[i + 1]};
  return blocks;
}

int64_t widest_handover(const Graph& model) {
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  int64_t widest = 0;
  for (const Range units : blocks_of(model)) {
    int64_t width = 0;
    for (const ActivationId value : carried[units.end]) width += model.activations[value].width;
    widest = std::max(widest, width);
  }
  return widest;
}

std::vector<const Node*> lookups_of(const Graph& model) {
  std::vector<const Node*> lookups;
  for (const PlacementUnit& unit : model.units) {
    if (unit.is_embedding()) lookups.push_back(&unit.nodes.front());
  }
  return lookups;
}

std::vector<ParameterId> matrices_of(Steps layers) {
  std::vector<ParameterId> ids;
  for (const Node* layer : layers) {
    if (const auto* experts = std::get_if<node::MoeFfn>(&layer->kind)) {
      for (const auto& projection : experts->projections) ids.push_back(projection.weight);
    } else {
      ids.push_back(layer->parameters.front());
    }
  }
  return ids;
}

}  // namespace shardfit
