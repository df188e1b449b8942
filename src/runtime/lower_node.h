// Lowers one graph node to device ops, for both replayed and eager runs.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "device/ops.h"
#include "plan/memory/memory_profile.h"

namespace shardfit {

struct NodeBinding {
  std::vector<Operand> inputs;
  Operand out;
  std::function<StackedWeight(ParameterId)> weight;
  std::span<const Region> rope_angles;
  Region state;  ///< The layer's KV cache or recurrent state.
  /// If the weights are in the expert cache, the table that maps experts to its slots.
  Region expert_slots;
  /// If a linear node's weight is a block of rows, the output column of its first row.
  int64_t first_column = 0;
  /// If true, an embedding's weight holds only the rows of the batch's tokens.
  bool is_gathered = false;
};

/// `node` must not be an all-reduce, a send or a receive, since those have no device ops.
std::vector<Op> lower_node(const Node& node, const NodeBinding& binding, const Graph& model,
                           const RuntimeConfig& config);

/// Returns an op that copies or adds a strided slice of `in` to a strided slice of `out`. A row of
/// `in` and a row of `out` must hold the same number of periods.
op::Rowwise strided_copy(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds = false);

/// Returns the slice that takes every column of each group of `length` columns.
inline StridedSlice full_slice(int64_t length) {
  return {length, {0, length}};
}

/// Returns the columns of a concatenation's output that come from one input.
StridedSlice concat_input_slice(const node::Concat& concat, int input);

/// Returns the op of a `node::RouterWeights` for one token.
rowwise::RouterWeights router_weights_op(const Node& node, const NodeBinding& binding);

}  // namespace shardfit
