// Decides which heads, columns and experts each tensor-parallel rank holds.

#pragma once

#include <map>
#include <span>
#include <vector>

#include "model/passes/tp_plan.h"

namespace shardfit {

/// An axis, partitioned among ranks. Any part may be empty. Parts can overlap only if the axis is
/// the KV heads.
struct Partition {
  int64_t total = 0;  ///< The length of the axis, in heads, experts or the like.
  std::vector<Range> parts;

  /// Returns a rank's part of a tensor that has `size` elements along the axis.
  Range of(int rank, int64_t size) const { return parts[rank].scaled(size / total); }
  /// Returns the first rank whose part is not empty.
  int first_holder() const;
  /// Whether both partitions split a dimension of `size` elements in the same way.
  bool splits_like(const Partition& other, int64_t size) const;
  /// Whether a dimension of `size` elements is cut only at multiples of `multiple`. The end of the
  /// dimension does not count as a cut.
  bool is_aligned(int64_t size, int64_t multiple) const;
};

/// Whether each rank can fake-quantize its part of an activation without seeing the other parts.
bool can_fake_quantize_locally(const ActivationQuant& params, const Partition& partition,
                               int64_t width);

/// Splits [0, total) into one consecutive range per rank, in steps of `granularity`. The split
/// minimizes the maximum over all ranks of (load + range size) / weight. A rank's load is the
/// amount that it already holds.
std::vector<Range> apportion(int64_t total, int64_t granularity, std::span<const double> weights,
                             std::span<const double> loads = {});

/// How one unit is sharded.
struct UnitSharding {
  /// Each node's split. It differs from the requested split if the weight's format does not allow
  /// that.
  std::vector<Split> splits;
  std::map<Axis, Partition> axes;
};

/// Partitions each of `units` among ranks, in proportion to `weights`, which has one number per
/// rank. No head is cut. No quantization block is cut either, unless there are fewer blocks than
/// ranks.
std::map<int, UnitSharding> partition_units(const Graph& model, const Splits& splits, Range units,
                                            std::span<const double> weights);

}  // namespace shardfit
