#include "compress/calibration/subgraph.h"

#include <algorithm>

#include "model/graph/dataflow.h"

namespace shardfit {
namespace {

using NodeSpan = std::span<const Node* const>;

int64_t count_readers(ActivationId activation, NodeSpan nodes) {
  return std::ranges::count_if(
      nodes, [&](const Node* node) { return std::ranges::count(node->inputs, activation) > 0; });
}

/// Returns the leading linear nodes that share one input, or the leading MoE node.
NodeSpan leading_layers(NodeSpan nodes) {
  if (!nodes.front()->is_linear_module())
    return nodes.first(nodes.front()->is<node::MoeFfn>() ? 1 : 0);
  const auto reads_another = [&](const Node* node) {
    return !node->is_linear_module() || node->inputs.front() != nodes.front()->inputs.front();
  };
  return {nodes.begin(), std::ranges::find_if(nodes, reads_another)};
}

void find_inputs_and_outputs(Subgraph& subgraph, NodeSpan later,
                             std::span<const ActivationId> block_outputs) {
  const auto is_needed = [&](ActivationId activation) {
    return count_readers(activation, later) > 0 ||
           std::ranges::count(block_outputs, activation) > 0;
  };
  for (const Node* node : subgraph.nodes) {
    for (const ActivationId input : node->inputs) {
      if (std::ranges::count(subgraph.nodes, input, &Node::output) > 0 ||
          std::ranges::count(subgraph.inputs, input) > 0)
        continue;
      subgraph.inputs.push_back(input);
      if (!is_needed(input)) subgraph.freed.push_back(input);
    }
    if (is_needed(node->output)) subgraph.outputs.push_back(node->output);
  }
}

}  // namespace

std::vector<Subgraph> split_block(const Graph& model, Range units,
                                  std::span<const ActivationId> block_outputs,
                                  const std::function<bool(const Subgraph&)>& splits_before) {
  std::vector<const Node*> all;
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    for (const Node& node : model.units[unit].nodes) all.push_back(&node);
  }
  std::vector<Subgraph> subgraphs(1);
  for (NodeSpan remaining = all; !remaining.empty();) {
    const NodeSpan layers = leading_layers(remaining);
    if (!layers.empty()) {
      Subgraph subgraph{.nodes = subgraphs.back().nodes, .layers = {layers.begin(), layers.end()}};
      const ActivationId input = layers.front()->inputs.front();
      const auto smoothing_source = std::ranges::find(all, input, &Node::output);
      if (smoothing_source != all.end() && count_readers(input, all) == std::ssize(layers))
        subgraph.smoothing_source = *smoothing_source;
      if (splits_before(subgraph)) {
        find_inputs_and_outputs(subgraphs.back() = std::move(subgraph), remaining, block_outputs);
        subgraphs.emplace_back();
      }
    }
    const size_t count = std::max<size_t>(layers.size(), 1);
    subgraphs.back().nodes.insert(subgraphs.back().nodes.end(), remaining.begin(),
                                  remaining.begin() + count);
    remaining = remaining.subspan(count);
  }
  find_inputs_and_outputs(subgraphs.back(), {}, block_outputs);
  return subgraphs;
}

std::vector<Range> block_unit_ranges(const Graph& model) {
  const std::vector<int> starts = layer_starts(model);
  std::vector<Range> blocks(starts.size() - 1);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = {i == 0 ? 0 : starts[i], starts[i + 1]};
  return blocks;
}

int64_t max_block_output_width(const Graph& model) {
  const std::vector<std::vector<ActivationId>> carried = live_in_activations(model);
  int64_t widest = 0;
  for (const Range units : block_unit_ranges(model)) {
    int64_t width = 0;
    for (const ActivationId activation : carried[units.end])
      width += model.activations[activation].width;
    widest = std::max(widest, width);
  }
  return widest;
}

std::vector<ParameterId> weight_ids_of(NodeSpan layers) {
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
