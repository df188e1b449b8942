// Estimates the peak memory of calibration, and chooses batch sizes and offloading so that it fits.
#pragma once

#include "calibrate/block.h"

namespace shardfit {

/// The memory and threads available to one rank.
struct Workplace {
  DeviceBudget host;
  std::optional<DeviceBudget> gpu;
  int threads = 1;
  bool offload = true;

  DeviceName device() const { return gpu ? gpu->name : host.name; }
};

/// The memory that one rank needs, and the settings chosen to make it fit.
struct Needs {
  bool fits(const Workplace& place) const {
    return host_bytes <= place.host.bytes && (!place.gpu || gpu_bytes <= place.gpu->bytes);
  }

  Strides strides;
  bool spills = false;  ///< Whether activations are offloaded to disk.
  int64_t writing_batch = 1;
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
  uint64_t activation_bytes = 0;
};

struct Load {
  const Graph& model;
  std::span<const std::vector<Leg>> legs;
  int64_t tokens = 0;  ///< Calibration tokens on this rank.
  int64_t context = 0;
  int64_t written_samples = 0;  ///< Samples that the model has to generate.
  uint64_t writer_thread_bytes = 0;
  bool has_gptq = false;
};

/// Returns the fastest plan that fits, or the smallest plan if none fits.
Needs needs_of(const Load& load, const Workplace& place);

}  // namespace shardfit
