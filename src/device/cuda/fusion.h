// Kernel fusion for the CUDA device.

#pragma once

#include <vector>

#include "device/ops.h"

namespace shardfit::cuda {

/// Linear layers that share an input. The norm that produces the input is included if nothing else
/// reads its output.
struct Products {
  std::optional<op::Norm> norm;
  std::vector<op::Linear> linears;
  /// There are two layers, and the first only gates the second (SwiGLU or GeGLU).
  bool gated = false;
};

/// Attention. RoPE on the queries and keys is included if nothing else reads the rotated keys.
struct RotatedAttention {
  std::optional<op::Rope> queries;
  std::optional<op::Rope> keys;
  op::Attention attention;
};

using Task =
    std::variant<op::Embed, op::Norm, op::Round, op::Rope, op::HeadProduct, op::Convolve, op::Delta,
                 op::EachRow, op::Activate, op::Route, op::Experts, op::Mix, op::Combine,
                 op::Select, op::Copy, op::Multiply, rule::Any, Products, RotatedAttention>;

/// Groups ops into as few kernels as their memory overlaps allow. This matters because a decode
/// step spends as long between small kernels as in them.
std::vector<Task> fuse(const std::vector<Op>& ops);

}  // namespace shardfit::cuda
