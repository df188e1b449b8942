// Evaluates tapes on scalars, and compares their gradients with forward-mode differentiation.
#include "model/passes/autograd.h"

#include <gtest/gtest.h>

#include <random>

namespace shardfit {
namespace {

double scalar_weight(ParameterId id) {
  return 1 + 1.0 / (id + 2);
}

// Each node reads any earlier activations, so residuals are parallel, nested and read twice. The
// first unit is an embedding that trains, and the last is an LM head.
Graph random_residual_graph(std::mt19937& random) {
  Graph graph;
  const auto add = [&](const node::Kind& kind, std::vector<ActivationId> inputs) {
    const auto output = static_cast<ActivationId>(graph.activations.size());
    graph.activations.push_back({.width = 1});
    graph.parameters.push_back({.requires_grad = output == 0});
    graph.units.back().nodes.push_back({kind, std::move(inputs), {output}, output});
  };
  const auto last = [&] { return static_cast<ActivationId>(graph.activations.size()) - 1; };
  const auto recent = [&] { return std::max(0, last() - static_cast<int>(random() % 4)); };
  graph.units.emplace_back();
  add(node::Embedding{}, {});
  for (int count = 0; count < 12; ++count) {
    if (count % 4 == 0) graph.units.emplace_back();
    const auto choice = random() % 4;
    if (choice == 0) add(node::Linear{}, {recent()});
    if (choice == 1) add(node::Linear{Epilogue::add}, {recent(), recent()});
    if (choice == 2) add(node::Add{}, {recent(), recent()});
    if (choice == 3) add(node::Scale{}, {recent()});
  }
  graph.units.emplace_back();
  add(node::Linear{}, {last()});
  return graph;
}

double forward_mode_derivative(const Graph& graph) {
  std::vector<double> derivatives = {1};
  for (const PlacementUnit& unit : std::span(graph.units).subspan(1)) {
    for (const Node& node : unit.nodes) {
      const double factor = node.is<node::Add>() ? 1 : scalar_weight(node.parameters[0]);
      derivatives.push_back(factor * derivatives[node.inputs[0]] +
                            (node.inputs.size() > 1 ? derivatives[node.inputs[1]] : 0));
    }
  }
  return derivatives.back();
}

double taped_derivative(const Tape& tape) {
  using Kind = Tape::TapeNode::Kind;
  std::vector<double> buffers(tape.buffers.size(), std::numeric_limits<double>::quiet_NaN());
  for (size_t unit = tape.units.size(); unit-- > 0;) {
    for (const Tape::TapeNode& step : tape.units[unit].backward) {
      if (step.kind == Kind::loss) buffers[step.output] = 1;
      if (step.kind == Kind::add)
        buffers[step.output] = buffers[step.inputs[0]] + buffers[step.inputs[1]];
      if (step.kind != Kind::backward || step.node->is<node::Add>()) continue;
      if (step.node->is<node::Embedding>()) return buffers[step.output];
      const auto [buffer, accumulates] = step.gradients[0];
      buffers[buffer] = (accumulates ? buffers[buffer] : 0) +
                        scalar_weight(step.node->parameters[0]) * buffers[step.output];
    }
  }
  return 0;
}

TEST(Autograd, ResidualGradientsAreRightInAnyOrderOfNodes) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  for (int trial = 0; trial < 2000; ++trial) {
    const Graph graph = random_residual_graph(random);
    const double expected = forward_mode_derivative(graph);
    ASSERT_NEAR(taped_derivative(Tape(graph, false, false)), expected, 1e-12 * expected) << trial;
  }
}

}  // namespace
}  // namespace shardfit
