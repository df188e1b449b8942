// Slices a parameter for one tensor-parallel rank.

#pragma once

#include "model/graph/graph.h"

namespace shardfit {

/// Returns some rows, columns and experts of a parameter as a new parameter. The weights keep
/// exactly the values of the unsharded parameter, even if an edge falls inside a scale block or the
/// weights are quantized on load.
inline Parameter slice_parameter(Parameter parameter, const ShardSlice& slice) {
  if (slice == parameter.local_slice()) return parameter;
  parameter.shard_slice = slice;
  parameter.matrix = slice.full.slice(slice.rows).slice_columns(slice.columns);
  // A scheme fits its group size to the row length, so keep the group size of the unsharded row.
  if (parameter.scheme) parameter.scheme->group = slice.full.scaling.group;
  return parameter;
}

/// False for act-order weights, where a range of columns does not consist of regular groups.
inline bool can_slice_columns(const Parameter& parameter) {
  return !parameter.matrix.scaling.act_order;
}

}  // namespace shardfit
