// Kernel fusion for the CUDA device.

#pragma once

#include <vector>

#include "device/ops.h"

namespace shardfit::cuda {

/// Linear layers that share an input. If a norm produces that input for these layers alone, the
/// norm is fused too.
struct FusedLinears {
  std::optional<op::Norm> norm;
  std::vector<op::Linear> linears;
  /// If true, there are two layers. The first one's output is used only as the gate of the second
  /// (SwiGLU or GeGLU).
  bool gated = false;
};

/// RoPE on the queries and keys is fused into attention, unless another op reads the rotated keys.
struct FusedAttention {
  std::optional<op::Rope> queries;
  std::optional<op::Rope> keys;
  op::Attention attention;
};

using FusedOp = std::variant<op::Embedding, op::Norm, op::FakeQuant, op::Rope, op::PerHeadMatmul,
                             op::CausalConv1d, op::GatedDeltaNet, op::Rowwise, op::Unary, op::Route,
                             op::MoeFfn, op::MoeCombine, op::Binary, op::GatherRows,
                             op::CopyColumns, op::Gemm, rowwise::Any, FusedLinears, FusedAttention>;

/// Groups ops into as few kernels as possible. Overlapping buffers can prevent a fusion. Fusion
/// matters in decode, where the gaps between small kernels take as long as the kernels themselves.
std::vector<FusedOp> fuse(const std::vector<Op>& ops);

}  // namespace shardfit::cuda
