#pragma once

#include <map>
#include <span>
#include <vector>

#include "model/tp_plan.h"

namespace shardfit {

/// An axis, divided among ranks. Only the parts of KV heads can overlap, and any can be empty.
struct Division {
  int64_t total = 0;  ///< In heads, experts or the like.
  std::vector<Range> parts;

  /// A rank's part of something that has `size` elements along the axis.
  Range of(int rank, int64_t size) const { return parts[rank].scaled(size / total); }
  /// The first rank that has any.
  int first_holder() const;
  /// Whether both give each rank the same part of something of that size.
  bool cuts_like(const Division& other, int64_t size) const;
  /// Whether every edge of something of that size falls on a multiple of `step`, or at its end.
  bool is_aligned(int64_t size, int64_t step) const;
};

/// Whether each rank can round its part of a value of that width alone.
bool rounds_locally(const InputRounding& rounding, const Division& division, int64_t width);

/// Consecutive parts of [0, total) in whole `unit`s, so that the most that any has for its weight,
/// counting `loads`, is the least.
std::vector<Range> apportion(int64_t total, int64_t unit, std::span<const double> weights,
                             std::span<const double> loads = {});

/// How one unit is cut.
struct UnitShares {
  std::vector<Split> splits;  ///< The plan's, or the nearest that the weights allow.
  std::map<Axis, Division> axes;
};

/// Cuts each of `units` among ranks that should hold as much as `weights` say. Cuts fall between
/// whole heads, and between blocks of scales while there are as many blocks as ranks.
std::map<int, UnitShares> share_out(const Description& model, const Splits& splits, Range units,
                                    std::span<const double> weights);

}  // namespace shardfit
