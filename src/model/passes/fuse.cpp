// The fusion pass, which turns residual additions and gates into epilogues of linear nodes.

#include "model/graph/graph.h"

namespace shardfit {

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
           (consumer.is<node::Add>() || (fuses_gates && consumer.is<node::Gate>())) &&
           consumer.inputs[1] == producer.output && readers[producer.output] == 1;
  };

  for (PlacementUnit& unit : graph.units) {
    std::vector<Node> fused;
    for (Node& node : unit.nodes) {
      if (fused.empty() || !can_absorb(fused.back(), node)) {
        fused.push_back(std::move(node));
        continue;
      }
      const auto* gate = std::get_if<node::Gate>(&node.kind);
      fused.back().kind = node::Linear{gate != nullptr ? gate->function : Epilogue::add};
      fused.back().inputs.push_back(node.inputs[0]);
      fused.back().output = node.output;
    }
    unit.nodes = std::move(fused);
  }
}

}  // namespace shardfit
