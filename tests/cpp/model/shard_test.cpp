// Tests partitioning axes among ranks and sharding a graph.

#include "model/passes/partition.h"

#include <gmock/gmock.h>

#include "model/passes/shard.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;

TEST(Apportion, SplitsByWeightInWholePiecesWithAShortLastPiece) {
  EXPECT_THAT(apportion(2880, 32, std::vector(4, 1.0)),
              ElementsAre(Range{0, 736}, Range{736, 1472}, Range{1472, 2176}, Range{2176, 2880}));
  EXPECT_THAT(apportion(100, 32, std::vector{3.0, 1.0}), ElementsAre(Range{0, 96}, Range{96, 100}));
  EXPECT_THAT(apportion(1, 1, std::vector(2, 1.0)), ElementsAre(Range{0, 1}, Range{1, 1}));
  EXPECT_THAT(apportion(10, 1, std::vector(2, 1.0), std::vector{4.0, 0.0}),
              ElementsAre(Range{0, 3}, Range{3, 10}));
}

TEST(Partition, SplitsLikeAnotherWhereverTheirEmptyPartsLie) {
  const Partition queries{1, {{0, 1}, {1, 1}}};
  EXPECT_TRUE(queries.splits_like({1, {{0, 1}, {0, 0}}}, 8));
  EXPECT_FALSE(queries.splits_like({1, {{0, 1}, {0, 1}}}, 8));
}

TEST(Shard, DoesNotTurnAUnitBeforeTheBlocksIntoALayer) {
  Graph model = TinyModel({.layers = 2, .zeros = true}).fused();
  model.units[1].precedes_blocks = true;
  model.config.layers.pop_back();
  const Splits splits = resolve_tp_plan(choose_tp_plan("detect", model), model, {});
  for (const Shard& part : shard(model, splits, {0, {0, 1}, std::vector(2, 1.0)}))
    EXPECT_EQ(layer_starts(part.model), layer_starts(model));
}

int64_t count_all_reduces(const PlacementUnit& unit) {
  return std::ranges::count_if(unit.nodes, [](const Node& node) {
    return std::holds_alternative<node::AllReduce>(node.kind);
  });
}

TEST(Shard, HoldsEachQueryHeadOnceWithItsKvHeadAndAllReducesTwicePerBlock) {
  for (const auto& [heads, kv_heads] : {std::pair(28, 4), {9, 3}, {8, 8}, {6, 1}}) {
    const Graph model = TinyModel({.hidden = 8L * heads,
                                   .layers = 1,
                                   .heads = heads,
                                   .kv_heads = kv_heads,
                                   .zeros = true})
                            .fused();
    const Splits splits = resolve_tp_plan(choose_tp_plan("detect", model), model, {});
    for (size_t ranks = 2; ranks <= 33; ++ranks) {
      int64_t next = 0;
      for (const Shard& part : shard(model, splits, {0, {0, 1}, std::vector(ranks, 1.0)})) {
        EXPECT_EQ(count_all_reduces(part.model.units[1]), 2);
        if (part.query_heads.empty()) continue;
        EXPECT_EQ(std::exchange(next, part.query_heads.end), part.query_heads.begin);
        const int64_t group = heads / kv_heads;
        EXPECT_EQ(part.kv_heads.scaled(group), part.query_heads.aligned_outward(group));
      }
      EXPECT_EQ(next, heads);
    }
  }
}

}  // namespace
}  // namespace shardfit::test
