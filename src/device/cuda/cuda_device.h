#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "device/cuda/gpu.h"
#include "device/device.h"

namespace shardfit {

/// A GPU, with a stream for each queue. `readers` share the reading of files. A call blocks where
/// it needs the host: to fill staging memory, or to wait for a device that is no GPU.
std::unique_ptr<Device> make_cuda_device(const cuda::Gpu& gpu, std::shared_ptr<ThreadPool> readers);

namespace cuda {

/// For another library to queue work in. The device must be a GPU, which this selects. It throws
/// what has gone wrong there.
StreamHandle* compute_stream(Device& device);

}  // namespace cuda

}  // namespace shardfit
