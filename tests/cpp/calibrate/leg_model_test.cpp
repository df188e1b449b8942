#include "calibrate/leg_model.h"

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

  const LegModel own = model_of(model, {{&route, &experts}, {30}, {32}});
  const Graph& part = own.part;
  const auto parameter = [&](ParameterId id) { return part.parameters.at(id).name; };
  const auto value = [&](ActivationId id) { return part.activations.at(id).name; };
  EXPECT_THAT(own.origins, ElementsAre(50, 60, 70, 80, 90));
  EXPECT_EQ(part.parameters.size(), 5);
  EXPECT_EQ(part.activations.size(), 4);  // Includes the output of the Send node.

  const Node& kept = part.units.back().nodes.front();
  const auto& projections = std::get<node::MoeFfn>(kept.kind).projections;
  EXPECT_EQ(value(part.units.front().output()), "v30");
  EXPECT_EQ(value(kept.inputs[1]), "v31");
  EXPECT_EQ(value(part.units.back().nodes.back().inputs[0]), "v32");
  EXPECT_EQ(parameter(projections[1].weight), "p70");
  EXPECT_EQ(parameter(projections[1].bias.value_or(-1)), "p80");
  const FakeQuantRule rule =
      part.parameters[projections[0].weight].input_quant.value_or(FakeQuantRule());
  EXPECT_EQ(parameter(rule.parameters.at(0)), "p90");
}

}  // namespace
}  // namespace shardfit
