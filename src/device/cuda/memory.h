#pragma once

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

struct Memory {
  uint64_t usable = 0;  ///< What is free for an arena once a device is open and has run.
  uint64_t total = 0;
  bool miscomputed = false;  ///< When it ran.
};

/// Asks the driver. The first call for a GPU starts its context, runs kernels and cuBLAS once so
/// that they are loaded, and measures what an open device takes.
Memory measure_memory(const Gpu& gpu);

}  // namespace shardfit::cuda
