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

  void operator()(const op::Embed& embed) const;
  void operator()(const op::Norm& norm) const;
  void operator()(const op::Round& round) const;
  void operator()(const op::Rope& rope) const;
  void operator()(const op::HeadProduct& product) const;
  void operator()(const op::Convolve& convolution) const;
  void operator()(const op::Delta& delta) const;
  void operator()(const op::EachRow& each) const { launch(each.for_all(rows(each.out))); }
  void operator()(const op::Activate& activate) const;
  void operator()(const op::Route& route) const;
  void operator()(const op::Experts& experts) const;
  void operator()(const op::Mix& mix) const;
  void operator()(const op::Combine& combine) const;
  void operator()(const op::Select& select) const;
  void operator()(const op::Copy& copy) const;
  void operator()(const op::Multiply& product) const;
  void operator()(const rule::Any& any) const { launch(any); }
  void operator()(const Products& products) const;
  void operator()(const RotatedAttention& rotated) const;

  void launch(const KernelCall& call) const {
    gpu.check(gpu.runtime->launch(call, stream.handle()));
  }
  int rows(const Operand& operand) const { return as_int(sizes.count(operand.rows)); }

 private:
  // The columns of `in` are already in the order in which the weights store theirs.
  void multiply_directly(const Products& products, const float* in) const;
  /// Returns false, with nothing queued, if the workspace is too small.
  bool multiply_with_blas(const Products& products, const float* in, const Region& workspace) const;
  int splits_of(const op::Attention& attention, int64_t tokens) const;
};

}  // namespace shardfit::cuda
