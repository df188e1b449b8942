// Plans calibration's memory, by fitting each step's buffers and graphs into the device budgets.
#pragma once

#include <span>
#include <vector>

#include "compress/calibration/block_weights.h"
#include "compress/calibration/context.h"
#include "compress/calibration/subgraph.h"
#include "plan/peak_memory.h"
#include "plan/planner.h"

namespace shardfit {

/// The devices, memory and threads that one rank may use.
struct CalibrationResources {
  std::vector<DeviceBudget> devices;  ///< The GPUs, then at least one device on the host.
  int threads = 1;
  PlacementOptions options;  ///< Its devices and budgets are replaced by `devices`.
};

struct CalibrationWorkload {
  std::shared_ptr<const Graph> model;
  const WeightSelection& selection;
  std::span<const std::vector<Subgraph>> subgraphs;
  int64_t tokens = 0;  ///< Calibration tokens on this rank.
  int64_t context = 0;
  int64_t generated_samples = 0;  ///< Samples that the model has to generate.
  uint64_t writer_thread_bytes = 0;
  /// `--fit` will choose other schemes, so weights are counted at their stored size.
  bool schemes_may_change = false;
};

/// A use of the whole model, to generate text or to score it.
struct FullModelRun {
  int64_t context = 0;
  int64_t batch = 1;
  bool scoring = false;
};

/// The memory that one rank needs, and the settings chosen to make it fit.
struct CalibrationPlan {
  /// Chooses the fastest settings that fit, or the smallest if none do.
  static CalibrationPlan make(const CalibrationWorkload& workload,
                              const CalibrationResources& resources, const Reporter& reporter);

  /// Returns the device that runs a node of `model`, and accumulates the Hessian of its input.
  DeviceName device_of(const Node& node, const Graph& model) const;
  /// Places a subgraph on the devices. `held_bytes` is the host memory that stored activations and
  /// compressed weights use at the same time.
  Placement place(const ExtractedGraph& part, uint64_t held_bytes) const;
  /// Plans a run of the whole model, either original or compressed. Each device's budget is its
  /// peak memory in this calibration plan.
  ExecutionPlan plan_full_model(std::shared_ptr<const Graph> model, const FullModelRun& run) const;

  CalibrationResources resources;
  PeakMemory memory{resources.devices};
  std::vector<DeviceName> unit_devices;  ///< For each placement unit of the model.
  RuntimeConfig subgraph_config;
  BatchSizes batch_sizes;
  bool spills_to_disk = false;  ///< Whether activations are offloaded to disk.
  uint64_t activation_bytes = 0;
  int64_t generation_batch = 1;
};

}  // namespace shardfit
