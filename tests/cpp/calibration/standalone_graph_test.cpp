#include "compress/calibration/standalone_graph.h"

#include <gmock/gmock.h>

namespace shardfit {
namespace {

using testing::ElementsAre;

TEST(StandaloneGraph, HoldsOnlyWhatItsSubgraphUses) {
  Graph model;
  for (int id = 0; id < 100; ++id) {
    model.parameters.push_back({.name = "p" + std::to_string(id)});
    model.activations.push_back({.name = "v" + std::to_string(id)});
  }
  model.parameters[60].input_quant = FakeQuantRule{.parameters = {90}};
  const Node route{node::Linear{}, {30}, {50}, 31};
  const Node experts{
      node::MoeFfn{{{.weight = 60}, {.weight = 70, .bias = 80}}}, {30, 31}, {60, 70, 80}, 32};

  const StandaloneGraph standalone = make_standalone_graph(model, {{&route, &experts}, {30}, {32}});
  const Graph& graph = standalone.graph;
  const auto parameter = [&](ParameterId id) { return graph.parameters.at(id).name; };
  const auto activation = [&](ActivationId id) { return graph.activations.at(id).name; };
  EXPECT_THAT(standalone.original_ids, ElementsAre(50, 60, 70, 80, 90));
  EXPECT_EQ(graph.parameters.size(), 5);
  EXPECT_EQ(graph.activations.size(), 4);  // Includes the output of the Send node.

  const Node& copied = graph.units.back().nodes.front();
  const auto& projections = std::get<node::MoeFfn>(copied.kind).projections;
  EXPECT_EQ(activation(graph.units.front().output()), "v30");
  EXPECT_EQ(activation(copied.inputs[1]), "v31");
  EXPECT_EQ(activation(graph.units.back().nodes.back().inputs[0]), "v32");
  EXPECT_EQ(parameter(projections[1].weight), "p70");
  EXPECT_EQ(parameter(projections[1].bias.value_or(-1)), "p80");
  const FakeQuantRule rule =
      graph.parameters[projections[0].weight].input_quant.value_or(FakeQuantRule());
  EXPECT_EQ(parameter(rule.parameters.at(0)), "p90");
}

}  // namespace
}  // namespace shardfit
