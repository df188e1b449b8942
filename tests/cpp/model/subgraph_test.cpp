#include "model/passes/subgraph.h"

#include <gmock/gmock.h>

namespace shardfit {
namespace {

using testing::ElementsAre;

TEST(Subgraph, HoldsOnlyWhatItsNodesUse) {
  Graph model;
  for (int id = 0; id < 100; ++id) {
    model.parameters.push_back({.name = "p" + std::to_string(id)});
    model.activations.push_back({.name = "v" + std::to_string(id)});
  }
  model.parameters[60].input_quant = FakeQuantRule{.parameters = {90}};
  const Node route{node::Linear{}, {30}, {50}, 31};
  const Node experts{
      node::MoeFfn{{{.weight = 60}, {.weight = 70, .bias = 80}}}, {30, 31}, {60, 70, 80}, 32};

  model.units = {{"before", {Node{node::Add{}, {1, 2}, {}, 30}, route}}, {"experts", {experts}}};
  const std::vector<const Node*> nodes = {&model.units[0].nodes[1], model.units[1].nodes.data()};
  const ExtractedGraph part = extract_subgraph(model, nodes, std::vector{30}, std::vector{32});
  const Graph& graph = part.graph;
  const auto parameter = [&](ParameterId id) { return graph.parameters.at(id).name; };
  const auto activation = [&](ActivationId id) { return graph.activations.at(id).name; };
  EXPECT_THAT(part.parameter_origins, ElementsAre(50, 60, 70, 80, 90));
  EXPECT_EQ(graph.parameters.size(), 5);
  EXPECT_EQ(graph.activations.size(), 3);
  EXPECT_THAT(part.unit_origins, ElementsAre(0, 1));

  const Node& copied = graph.units.back().nodes.front();
  const auto& projections = std::get<node::MoeFfn>(copied.kind).projections;
  EXPECT_EQ(activation(graph.inputs.at(0)), "v30");
  EXPECT_EQ(activation(copied.inputs[1]), "v31");
  EXPECT_EQ(activation(graph.outputs.at(0)), "v32");
  EXPECT_EQ(parameter(projections[1].weight), "p70");
  EXPECT_EQ(parameter(projections[1].bias.value_or(-1)), "p80");
  const FakeQuantRule rule =
      graph.parameters[projections[0].weight].input_quant.value_or(FakeQuantRule());
  EXPECT_EQ(parameter(rule.parameters.at(0)), "p90");
}

}  // namespace
}  // namespace shardfit
