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
  /// The host memory that the process uses in addition to the graph's.
  uint64_t program_bytes = 0;
  /// Set if `graph` went through `prepare_training`. The planner then never lowers the context
  /// length or batch size.
  std::optional<TrainingConfig> training;
  DeviceMap device_map;  ///< If not empty, this overrides `options.device_map`.
  // Limits on the prefill chunk size that the planner chooses. They do not apply to training.
  int64_t min_chunk_tokens = 1;
  int64_t max_chunk_tokens = 512;
  /// Whether a `Scheduler` may run the graph. Only then do the options for the KV pool and for
  /// speculative decoding apply.
  bool generates = false;
  /// In `plan_graphs`, the first graph then takes all the memory that it can use.
  bool has_priority = false;
};

/// If the graph does not fit, the result's `report` gives the missing bytes and suggests flags.
ExecutionPlan plan_graph(const PlanRequest& request, const Machine& machine,
                         const Reporter& reporter);

/// Plans graphs that are loaded at the same time, such as a model and its teacher or baseline. The
/// graphs share the memory budgets of the first request. Each plan lists only its own part of those
/// budgets. If the graphs do not fit, the first plan reports the combined shortfall.
std::vector<ExecutionPlan> plan_graphs(std::span<const PlanRequest> requests,
                                       const Machine& machine, const Reporter& reporter);

}  // namespace shardfit
