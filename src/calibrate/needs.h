#pragma once

#include "calibrate/block.h"

namespace shardfit {

/// Where one rank works.
struct Workplace {
  DeviceBudget host;
  std::optional<DeviceBudget> gpu;
  int threads = 1;
  bool offload = true;

  DeviceName device() const { return gpu ? gpu->name : host.name; }
};

/// What a rank's calibration takes, and the choices that make it fit.
struct Needs {
  bool fits(const Workplace& place) const {
    return host_bytes <= place.host.bytes && (!place.gpu || gpu_bytes <= place.gpu->bytes);
  }

  Strides strides;
  bool spills = false;  ///< The activations lie on disk.
  int64_t writing_batch = 1;
  uint64_t host_bytes = 0;
  uint64_t gpu_bytes = 0;
  uint64_t activation_bytes = 0;
};

struct Load {
  const Description& model;
  std::span<const std::vector<Leg>> legs;
  int64_t tokens = 0;  ///< Of this rank.
  int64_t context = 0;
  int64_t written_samples = 0;  ///< That the model must write.
  uint64_t writer_thread_bytes = 0;
  bool has_gptq = false;
};

/// The fastest way that fits, or else the smallest.
Needs needs_of(const Load& load, const Workplace& place);

}  // namespace shardfit
