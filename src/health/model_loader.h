// The interface through which recovery plans and loads a model again.
#pragma once

#include <memory>
#include <vector>

#include "runtime/env.h"
#include "runtime/runner.h"

namespace shardfit {

/// Plans and loads one model, any number of times.
class ModelLoader {
 public:
  virtual ~ModelLoader() = default;

  virtual const Reporter& reporter() const = 0;
  /// Returns whether the ranks are separate processes. Those exit at a fault and cannot recover.
  virtual bool is_multi_process() const = 0;

  virtual Plan plan(const PlacementOptions& options, const Workload& workload) = 0;
  virtual std::shared_ptr<const Graph> graph(const Plan& plan) = 0;
  virtual std::vector<File> open_shards() = 0;
  virtual std::unique_ptr<Runner> load(const Plan& plan, const RuntimeEnv& env) = 0;
};

}  // namespace shardfit
