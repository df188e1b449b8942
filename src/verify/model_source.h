#pragma once

#include <memory>
#include <vector>

#include "runtime/rig.h"
#include "runtime/runner.h"

namespace shardfit {

/// A model that can be planned and loaded any number of times.
class ModelSource {
 public:
  virtual ~ModelSource() = default;

  virtual const Reporter& reporter() const = 0;
  /// Whether other processes run it too. They end at a fault.
  virtual bool is_shared() const = 0;

  virtual Plan plan(const PlacementOptions& options, const Workload& workload) = 0;
  virtual std::shared_ptr<const Description> description(const Plan& plan) = 0;
  virtual std::vector<File> open_shards() = 0;
  virtual std::unique_ptr<Runner> load(const Plan& plan, const Rig& rig) = 0;
};

}  // namespace shardfit
