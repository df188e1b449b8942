// Finds which GPU kernels a model needs, for the load-time self-test.
#pragma once

#include "device/cuda/self_test.h"
#include "plan/memory/memory_profile.h"

namespace shardfit {

cuda::KernelUse kernel_use(const Graph& model, const RuntimeConfig& config);

}  // namespace shardfit
