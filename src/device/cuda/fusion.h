#pragma once

#include <vector>

#include "device/ops.h"

namespace shardfit::cuda {

/// Products of one input, and the norm that gives it if nothing else needs that.
struct Products {
  std::optional<op::Norm> norm;
  std::vector<op::Linear> linears;
  bool gated = false;  ///< The first of two serves only to gate the second.
};

/// Attention, with the rotations of its queries and keys if nothing else needs the rotated keys.
struct RotatedAttention {
  std::optional<op::Rope> queries;
  std::optional<op::Rope> keys;
  op::Attention attention;
};

using Task =
    std::variant<op::Embed, op::Norm, op::Round, op::Rope, op::HeadProduct, op::Convolve, op::Delta,
                 op::EachRow, op::Activate, op::Route, op::Experts, op::Mix, op::Combine,
                 op::Select, op::Copy, op::Multiply, rule::Any, Products, RotatedAttention>;

/// Groups operations into as few kernels as their memory allows: a decode step spends as long
/// between small kernels as in them.
std::vector<Task> fuse(const std::vector<Op>& ops);

}  // namespace shardfit::cuda
