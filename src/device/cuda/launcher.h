// Turns each op into kernel launches and cuBLAS calls.

#pragma once

#include "device/cuda/fusion.h"
#include "device/cuda/stream.h"

namespace shardfit::cuda {

inline float* floats(const Operand& operand) {
  return address<float>(operand.region);
}

inline PackedWeight packed(const Weight& weight) {
  return {address(weight.region), weight.matrix};
}

inline PackedWeight packed(const StackedWeight& stack) {
  return {address(stack.region), stack.matrix, stack.stride};
}

template <typename T>
PackedWeight packed(const std::optional<T>& weight) {
  return weight ? packed(*weight) : PackedWeight();
}

/// Returns the workspace with its start aligned for cuBLAS and vector loads.
Region aligned(const Region& workspace);

/// Queues the kernels of fused ops for one size of forward call. The kernels read tokens and
/// positions from GPU memory, so the launches can be captured as a CUDA graph and replayed. The one
/// exception is an MoE layer whose tokens the host sorts by expert.
struct Launcher {
  const Gpu& gpu;
  Stream& stream;
  BlasHandle* blas;
  const CallRegions& regions;
  const Launch& sizes;

  void launch_all(const std::vector<FusedOp>& fused_ops) const;
  void launch(const KernelCall& call) const { stream.launch(call); }
  int rows(const Operand& operand) const { return as_int(sizes.count(operand.rows)); }
};

/// Returns whether the workspace is large enough for the kernels to look up the experts of up to
/// `gpu::kMaxGemvRows` tokens on the GPU. The planner always reserves enough.
bool can_route_on_gpu(const op::MoeFfn& moe, const Region& workspace);

/// Queues the layer's kernels. With many tokens or too little workspace, this waits for the
/// router's output and sorts it by expert on the host. A CUDA graph cannot capture that.
void launch_moe(const Launcher& launcher, const op::MoeFfn& moe);

}  // namespace shardfit::cuda
