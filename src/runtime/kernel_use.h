#pragma once

#include "device/cuda/self_test.h"
#include "plan/footprint.h"

namespace shardfit {

/// What a GPU must be tested for before it runs the model.
cuda::KernelUse kernel_use(const Description& model, const Sizing& sizing);

}  // namespace shardfit
