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
                           const ModelConfig& spec, std::span<const Region> angles);

/// Returns an op that copies or adds a strided slice of `in` to a strided slice of `out`. Both
/// slices must repeat the same number of times in a row.
op::Rowwise move_stripes(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds = false);

/// Returns the slice that takes every column of each group of `length` columns.
inline StridedSlice whole_runs(int64_t length) {
  return {length, {0, length}};
}

/// Returns the columns of a concatenation's output that come from one input.
StridedSlice stripes_of(const node::Concat& join, int input);

/// Returns the op for one token. `operands.last` holds the router scores, unless there is a weight.
rowwise::RouterWeights reweigh_rule(const node::RouterWeights& step, const Operands& operands);

}  // namespace shardfit
