#pragma once

#include "model/description.h"

namespace shardfit {

/// Some rows, columns and experts of a parameter, as a parameter of its own. The weights have
/// exactly the values that they have in the whole, even where an edge falls inside a block of
/// scales, or they are quantized while they are loaded.
inline Parameter cut(Parameter parameter, const Excerpt& part) {
  if (part == parameter.part()) return parameter;
  parameter.excerpt = part;
  parameter.matrix = part.whole.slice(part.rows).slice_columns(part.columns);
  // A scheme fits its groups to the length of a row, which must be that of the whole.
  if (parameter.scheme) parameter.scheme->group = part.whole.scaling.group;
  return parameter;
}

/// False where the columns are reordered, so that a run of them has no regular groups.
inline bool can_cut_columns(const Parameter& parameter) {
  return !parameter.matrix.scaling.reordered;
}

}  // namespace shardfit
