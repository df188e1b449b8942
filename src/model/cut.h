// Slices a parameter for one tensor-parallel rank.

#pragma once

#include "model/description.h"

namespace shardfit {

/// Returns some rows, columns and experts of a parameter as a new parameter. The weights keep
/// exactly the values of the unsharded parameter, even if an edge falls inside a scale block or the
/// weights are quantized on load.
inline Parameter cut(Parameter parameter, const Excerpt& part) {
  if (part == parameter.part()) return parameter;
  parameter.excerpt = part;
  parameter.matrix = part.whole.slice(part.rows).slice_columns(part.columns);
  // A scheme fits its group size to the row length, so keep the group size of the unsharded row.
  if (parameter.scheme) parameter.scheme->group = part.whole.scaling.group;
  return parameter;
}

/// False for act-order weights, where a range of columns does not consist of regular groups.
inline bool can_cut_columns(const Parameter& parameter) {
  return !parameter.matrix.scaling.act_order;
}

}  // namespace shardfit
