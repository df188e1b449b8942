// Estimates the peak memory of calibration, and chooses batch sizes and offloading so that it fits.
#pragma once

#include "compress/calibration/calibrator.h"

namespace shardfit {

/// The memory and threads available to one rank.
struct CalibrationResources {
  DeviceBudget host;
  std::optional<DeviceBudget> gpu;
  int threads = 1;
  bool offload = true;

  DeviceName device() const { return gpu ? gpu->name : host.name; }
};

/// The memory that one rank needs, and the settings chosen to make it fit.
struct CalibrationPlan {
  bool fits(const CalibrationResources& resources) const {
    return host_bytes <= resources.host.bytes &&
           (!resources.gpu || gpu_bytes <= resources.gpu->bytes);
  }

  BatchSizes batch_sizes;
  bool spills_to_disk = false;  ///< Whether activations are offloaded to disk.
  int64_t generation_batch = 1;
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
  uint64_t activation_bytes = 0;
};

struct CalibrationWorkload {
  const Graph& model;
  std::span<const std::vector<Subgraph>> subgraphs;
  int64_t tokens = 0;  ///< Calibration tokens on this rank.
  int64_t context = 0;
  int64_t generated_samples = 0;  ///< Samples that the model has to generate.
  uint64_t writer_thread_bytes = 0;
  bool has_gptq = false;
};

/// Returns the fastest plan that fits, or the smallest plan if none fits.
CalibrationPlan make_calibration_plan(const CalibrationWorkload& workload,
                                      const CalibrationResources& resources);

}  // namespace shardfit
