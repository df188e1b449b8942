// Kernel fusion for the CUDA device.

#pragma once

#include <vector>

#include "device/ops.h"

namespace shardfit::cuda {

/// Linear layers that share an input. The norm that produces the input is included if nothing else
/// reads its output.
struct FusedLinears {
  std::optional<op::Norm> norm;
  std::vector<op::Linear> linears;
  /// There are two layers, and the first only gates the second (SwiGLU or GeGLU).
  bool gated = false;
};

/// Attention. RoPE on the queries and keys is included if nothing else reads the rotated keys.
struct FusedAttention {
  std::optional<op::Rope> queries;
  std::optional<op::Rope> keys;
  op::Attention attention;
};

using FusedOp = std::variant<op::Embedding, op::Norm, op::FakeQuant, op::Rope, op::PerHeadMatmul,
                             op::CausalConv1d, op::GatedDeltaNet, op::Rowwise, op::Unary, op::Route,
                             op::MoeFfn, op::MoeCombine, op::Binary, op::GatherRows,
                             op::CopyColumns, op::Gemm, rowwise::Any, FusedLinears, FusedAttention>;

/// Groups ops into as few kernels as their memory overlaps allow. This matters because a decode
/// step spends as long between small kernels as in them.
std::vector<FusedOp> fuse(const std::vector<Op>& ops);

}  // namespace shardfit::cuda
