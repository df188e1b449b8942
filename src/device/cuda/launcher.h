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

/// All of it from the first address that suits cuBLAS and wide loads.
Region aligned(const Region& workspace);

/// Queues the kernels of tasks for one size of call. Nothing in them depends on the call's tokens
/// or positions, which the kernels read from the GPU's memory, so they can be kept as a graph.
/// The one exception is experts that are sorted on the host.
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
  // `in` has its columns in the order of the weights'.
  void multiply_directly(const Products& products, const float* in) const;
  /// Returns false, with nothing queued, if the workspace is too small.
  bool multiply_with_blas(const Products& products, const float* in, const Region& workspace) const;
  int splits_of(const op::Attention& attention, int64_t tokens) const;
};

}  // namespace shardfit::cuda
