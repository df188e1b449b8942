// The fusion pass, which turns residual additions and gates into epilogues of linear nodes.

#include <algorithm>

#include "model/graph/graph.h"

namespace shardfit {
namespace {

Epilogue as_epilogue(const node::Kind& kind) {
  if (std::holds_alternative<node::Add>(kind)) return Epilogue::add;
  if (const auto* gate = std::get_if<node::Gate>(&kind)) return gate->function;
  return Epilogue::none;
}

}  // namespace

void fuse(Graph& graph, bool fuses_gates) {
  std::vector<int> readers(graph.activations.size());
  for (const ActivationId output : graph.outputs) ++readers[output];
  for (const PlacementUnit& unit : graph.units) {
    for (const Node& node : unit.nodes) {
      for (const ActivationId input : node.inputs) ++readers[input];
    }
  }
  const auto can_absorb = [&](const Node& producer, const Node& consumer) {
    const auto* linear = std::get_if<node::Linear>(&producer.kind);
    return linear != nullptr && linear->epilogue == Epilogue::none &&
           as_epilogue(consumer.kind) != Epilogue::none && consumer.inputs[1] == producer.output &&
           readers[producer.output] == 1 && (fuses_gates || !consumer.is<node::Gate>());
  };

  for (PlacementUnit& unit : graph.units) {
    std::vector<Node> fused;
    for (Node& node : unit.nodes) {
      if (fused.empty() || !can_absorb(fused.back(), node)) {
        fused.push_back(std::move(node));
        continue;
      }
      fused.back().kind = node::Linear{as_epilogue(node.kind)};
      fused.back().inputs.push_back(node.inputs[0]);
      fused.back().output = node.output;
    }
    unit.nodes = std::move(fused);
  }
}

}  // namespace shardfit
