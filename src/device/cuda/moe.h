// Runs the experts of an MoE layer on a GPU.

#pragma once

#include "device/cuda/launcher.h"

namespace shardfit::cuda {

/// Returns whether the workspace is large enough for the kernels to look up the experts of up to
/// `gpu::kMaxGemvRows` tokens on the GPU. A planned workspace always is.
bool can_route_on_gpu(const op::MoeFfn& moe, const Region& workspace);

/// Queues the layer's kernels. With many tokens or too little workspace, this waits for the
/// router's output and sorts it by expert on the host. A CUDA graph cannot capture that.
void launch_moe(const Launcher& launcher, const op::MoeFfn& moe);

}  // namespace shardfit::cuda
