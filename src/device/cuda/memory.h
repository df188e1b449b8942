// Measures how much of a GPU's memory a plan can use.

#pragma once

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

struct Memory {
  uint64_t usable = 0;  ///< Bytes still free once the device is open and has run its kernels.
  uint64_t total = 0;
  bool miscomputed = false;  ///< The GPU failed its self-test during the measurement.
};

/// Asks the driver for the free memory. The first call for a GPU creates its context, runs the
/// kernels and cuBLAS once to load them, and measures the overhead of an open device.
Memory measure_memory(const Gpu& gpu);

}  // namespace shardfit::cuda
