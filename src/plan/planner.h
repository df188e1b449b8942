// The planner's entry point. It fits one or several graphs into the budgets of a machine.
#pragma once

#include <span>
#include <vector>

#include "plan/execution_plan.h"
#include "plan/search/device_map.h"

namespace shardfit {

/// The longest context that the planner chooses by itself.
constexpr int64_t kDefaultContext = 4096;

/// A graph to plan, and what it will be used for.
struct PlanRequest {
  std::shared_ptr<const Graph> graph;
  PlacementOptions options;
  Workload workload;
  /// The host memory that the process takes apart from the graph.
  uint64_t program_bytes = 0;
  /// Set for a graph from `prepare_training`. Its context and batch are never lowered.
  std::optional<TrainingConfig> training;
  DeviceMap device_map;  ///< Unless it is empty, it replaces `options.device_map`.
  // The range of tokens per forward call, outside training.
  int64_t min_chunk_tokens = 1;
  int64_t max_chunk_tokens = 512;
};

/// When nothing fits, the plan's report says so, with the shortfall and suggestions.
ExecutionPlan plan_graph(const PlanRequest& request, const Machine& machine,
                         const Reporter& reporter);

/// Plans graphs that are loaded at the same time, such as a model and its teacher or baseline. The
/// first request's budgets are divided among them, and each plan lists only its own part. If they
/// do not fit, the first plan reports the combined shortfall.
std::vector<ExecutionPlan> plan_graphs(std::span<const PlanRequest> requests,
                                       const Machine& machine, const Reporter& reporter);

}  // namespace shardfit
