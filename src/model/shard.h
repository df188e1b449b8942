#pragma once

#include <span>
#include <vector>

#include "model/flow.h"
#include "model/tp_plan.h"

namespace shardfit {

/// What one rank runs.
struct Shard {
  Description model;
  // What it holds of its first block; of the width, in the first that is cut.
  Range query_heads;
  Range kv_heads;
  Range ffn;
  Range experts;
  Range logits;  ///< Those that it delivers. Each has one such rank.
};

/// Consecutive layers, and the ranks that run them together.
struct PipelineStage {
  int index = 0;
  Range layers;
  std::span<const double> weights;  ///< How much each of its ranks should hold.
};

/// The shards of a stage's ranks. All stages have as many, and ranks are numbered stage by stage.
std::vector<Shard> shard(const Description& model, const Splits& splits,
                         const PipelineStage& stage);

}  // namespace shardfit
