// Turns each op into kernel launches and cuBLAS calls.

#pragma once

#include "device/cuda/fusion.h"
#include "device/cuda/stream.h"

namespace shardfit::cuda {

inline int as_int(int64_t count) {
  return static_cast<int>(count);
}

inline float* floats(const Operand& operand) {
  return address<float>(operand.region);
}

/// Returns the workspace from its first address that is aligned for cuBLAS and vector loads.
Region aligned(const Region& workspace);

/// Queues the kernels of fused ops for one size of forward call. The kernels read tokens and
/// positions from GPU memory, so the launches can be captured as a CUDA graph and replayed. The one
/// exception is an MoE layer that is sorted on the host.
struct Launcher {
  const Gpu& gpu;
  Stream& stream;
  BlasHandle* blas;
  const CallRegions& regions;
  const Launch& sizes;

  void operator()(const op::Embedding& embed) const;
  void operator()(const op::Norm& norm) const;
  void operator()(const op::FakeQuant& fake_quant) const;
  void operator()(const op::Rope& rope) const;
  void operator()(const op::PerHeadMatmul& matmul) const;
  void operator()(const op::CausalConv1d& convolution) const;
  void operator()(const op::GatedDeltaNet& delta) const;
  void operator()(const op::Rowwise& each) const { launch(each.for_rows(rows(each.out))); }
  void operator()(const op::Unary& unary) const;
  void operator()(const op::Route& route) const;
  void operator()(const op::MoeFfn& moe) const;
  void operator()(const op::MoeCombine& moe_combine) const;
  void operator()(const op::Binary& combine) const;
  void operator()(const op::GatherRows& gather) const;
  void operator()(const op::CopyColumns& copy) const;
  void operator()(const op::Gemm& matmul) const;
  void operator()(const rowwise::Any& rowwise_op) const { launch(rowwise_op); }
  void operator()(const FusedLinears& fused) const;
  void operator()(const FusedAttention& fused) const;

  void launch(const KernelCall& call) const {
    gpu.check(gpu.runtime->launch(call, stream.handle()));
  }
  int rows(const Operand& operand) const { return as_int(sizes.count(operand.rows)); }

 private:
  // The columns of `in` are already in the order in which the weights store theirs.
  void launch_gemv(const FusedLinears& fused, const float* in) const;
  /// Returns false, with nothing queued, if the workspace is too small.
  bool try_cublas(const FusedLinears& fused, const float* in, const Region& workspace) const;
  int splits_of(const op::Attention& attention, int64_t tokens) const;
};

}  // namespace shardfit::cuda
