#pragma once

#include "device/cuda/launcher.h"

namespace shardfit::cuda {

/// Whether the workspace lets the kernels find the experts of up to `gpu::kDirectRows` tokens by
/// themselves. That of a plan does.
bool can_route_on_gpu(const op::Experts& experts, const Region& workspace);

/// Where they do not, this waits for the choices and sorts them by expert, which no graph can hold.
void launch_experts(const Launcher& launcher, const op::Experts& experts);

}  // namespace shardfit::cuda
