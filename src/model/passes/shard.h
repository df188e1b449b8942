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
  // The parts that this rank holds. The heads are those of its first block. `ffn` and `experts` are
  // those of its first sharded MLP or MoE.
  Range query_heads;
  Range kv_heads;
  Range ffn;
  Range experts;
  /// The part of the vocabulary whose logits this rank supplies. Each logit comes from exactly one
  /// rank.
  Range logits;
};

/// Consecutive layers, and the ranks that run them together.
struct PipelineStage {
  int index = 0;
  Range layers;
  std::span<const double> weights;  ///< The ranks' shards are sized in proportion to these numbers.
};

/// Returns the shards of a stage's ranks. All stages have the same number of ranks, and ranks are
/// numbered stage by stage.
std::vector<Shard> shard(const Graph& model, const Splits& splits, const PipelineStage& stage);

}  // namespace shardfit
