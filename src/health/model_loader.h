// The interface through which recovery plans and loads a model again.
#pragma once

#include <memory>
#include <vector>

#include "plan/execution_plan.h"
#include "runtime/env.h"
#include "runtime/runner.h"

namespace shardfit {

class ModelLoader {
 public:
  virtual ~ModelLoader() = default;

  virtual const Reporter& reporter() const = 0;
  /// Returns whether the ranks are separate processes. Such ranks exit at a fault and cannot
  /// recover.
  virtual bool is_multi_process() const = 0;

  virtual ExecutionPlan plan(const PlacementOptions& options, const Workload& workload) = 0;
  /// Converts a `Plan` to an `ExecutionPlan`. The plan's options determine the graph.
  virtual ExecutionPlan resolve(const Plan& report) = 0;
  virtual std::vector<File> open_shards() = 0;
  virtual std::unique_ptr<Runner> load(const ExecutionPlan& plan, const RuntimeEnv& env) = 0;
};

}  // namespace shardfit
