// The `Device` implementation for NVIDIA GPUs.

#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "device/cuda/gpu.h"
#include "device/device.h"

namespace shardfit {

/// Opens a GPU, with one CUDA stream for each queue. The `readers` threads read files in parallel.
/// The device's methods block only to fill a staging buffer, or to wait for a non-GPU device.
std::unique_ptr<Device> make_cuda_device(const cuda::Gpu& gpu, std::shared_ptr<ThreadPool> readers);

namespace cuda {

/// Selects the device's GPU and returns its compute stream, so that a library such as NCCL can
/// queue work on it. The device must be a GPU. Throws any earlier error of that device.
StreamHandle* compute_stream(Device& device);

}  // namespace cuda

}  // namespace shardfit
