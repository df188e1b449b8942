// Decides which heads, columns and experts each tensor-parallel rank holds.

#pragma once

#include <map>
#include <span>
#include <vector>

#include "model/passes/tp_plan.h"

namespace shardfit {

/// An axis, partitioned among ranks. Any part may be empty. Only parts of the KV heads can overlap.
struct Partition {
  int64_t total = 0;  ///< The length of the axis, in heads, experts or the like.
  std::vector<Range> parts;

  /// Returns a rank's part of a tensor that has `size` elements along the axis.
  Range of(int rank, int64_t size) const { return parts[rank].scaled(size / total); }
  /// Returns the first rank whose part is not empty.
  int first_holder() const;
  /// Whether both partitions give each rank the same part of `size` elements.
  bool splits_like(const Partition& other, int64_t size) const;
  /// Whether, over `size` elements, every boundary is a multiple of `multiple` or is the end.
  bool is_aligned(int64_t size, int64_t multiple) const;
};

/// Whether each rank can fake-quantize its part of an activation without seeing the other parts.
bool can_fake_quantize_locally(const ActivationQuant& params, const Partition& partition,
                               int64_t width);

/// Splits [0, total) into one consecutive range per rank, in steps of `granularity`. The split
/// minimizes the largest (load + size) / weight, where `loads` is what the ranks already hold.
std::vector<Range> apportion(int64_t total, int64_t granularity, std::span<const double> weights,
                             std::span<const double> loads = {});

/// How one unit is sharded.
struct UnitSharding {
  std::vector<Split> splits;  ///< The plan's splits, or the nearest that the weights allow.
  std::map<Axis, Partition> axes;
};

/// Partitions each of `units` among ranks, in proportion to `weights`. Boundaries fall between
/// whole heads. They also fall between scale blocks if there are at least as many blocks as ranks.
std::map<int, UnitSharding> partition_units(const Graph& model, const Splits& splits, Range units,
                                            std::span<const double> weights);

}  // namespace shardfit
