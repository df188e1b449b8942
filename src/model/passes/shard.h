// The sharding pass, which derives each rank's graph for tensor and pipeline parallelism.

#pragma once

#include <span>
#include <vector>

#include "model/graph/dataflow.h"
#include "model/passes/tp_plan.h"

namespace shardfit {

/// What one rank runs.
struct Shard {
  Graph model;
  // The rank's part of its first block. `ffn` and `experts` refer to its first sharded MLP or MoE.
  Range query_heads;
  Range kv_heads;
  Range ffn;
  Range experts;
  /// The logits that this rank delivers. Each logit comes from exactly one rank.
  Range logits;
};

/// Consecutive layers, and the ranks that run them together.
struct PipelineStage {
  int index = 0;
  Range layers;
  std::span<const double> weights;  ///< The relative share of each of the stage's ranks.
};

/// Returns the shards of a stage's ranks. All stages have the same number of ranks, and ranks are
/// numbered stage by stage.
std::vector<Shard> shard(const Graph& model, const Splits& splits, const PipelineStage& stage);

}  // namespace shardfit
