// Lowers the graph nodes that inference and training bind to memory in the same way.
#pragma once

#include <span>
#include <vector>

#include "device/ops.h"
#include "model/graph/graph.h"

namespace shardfit {

/// The device memory of a node with at most two inputs and one parameter.
struct Operands {
  Operand first;
  Operand last;
  Operand out;
  std::optional<Weight> weight;
};

/// Returns the device ops for a node that keeps no state and whose weight is never split.
std::vector<Op> simple_ops(const node::Kind& kind, const Operands& operands,
                           const ModelConfig& model_config, std::span<const Region> angles);

/// Returns an op that copies or adds a strided slice of `in` to a strided slice of `out`. Both
/// slices must repeat the same number of times in a row.
op::Rowwise strided_copy(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds = false);

/// Returns the slice that takes every column of each group of `length` columns.
inline StridedSlice full_slice(int64_t length) {
  return {length, {0, length}};
}

/// Returns the columns of a concatenation's output that come from one input.
StridedSlice concat_input_slice(const node::Concat& concat, int input);

/// Returns the op for one token. `operands.last` holds the router scores, unless there is a weight.
rowwise::RouterWeights router_weights_op(const node::RouterWeights& node, const Operands& operands);

}  // namespace shardfit
