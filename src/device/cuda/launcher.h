#pragma once

#include "device/cuda/fusion.h"
#include "device/cuda/gpu.h"

namespace shardfit::cuda {

/// Queues the kernels of tasks for one size of call. Nothing in them depends on the call's tokens
/// or positions, which the kernels read from the GPU's memory, so they can be kept as a graph.
struct Launcher {
  const Gpu& gpu;
  StreamHandle* stream;
  BlasHandle* blas;
  const CallRegions& regions;
  const Launch& sizes;

  void operator()(const op::Embed& embed) const;
  void operator()(const op::Norm& norm) const;
  void operator()(const op::Round& round) const;
  void operator()(const op::Rope& rope) const;
  void operator()(const op::Combine& combine) const;
  void operator()(const op::Select& select) const;
  void operator()(const Products& products) const;
  void operator()(const RotatedAttention& rotated) const;

 private:
  void launch(const KernelCall& call) const { gpu.check(gpu.runtime->launch(call, stream)); }
  int rows(const Operand& operand) const { return static_cast<int>(sizes.count(operand.rows)); }
  // `in` has its columns in the order of the weights'.
  void multiply_directly(const Products& products, const float* in) const;
  /// Returns false, with nothing queued, if the workspace is too small.
  bool multiply_with_blas(const Products& products, const float* in, const Region& workspace) const;
  int splits_of(const op::Attention& attention) const;
};

}  // namespace shardfit::cuda
