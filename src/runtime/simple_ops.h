#pragma once

#include <span>
#include <vector>

#include "device/ops.h"
#include "model/description.h"

namespace shardfit {

/// Where a device has what a step of at most two inputs and one parameter uses.
struct Operands {
  Operand first;
  Operand last;
  Operand out;
  std::optional<Weight> weight;
};

/// The operations of a step that running and training bind alike: one that keeps no state, and
/// whose weight comes whole.
std::vector<Op> simple_ops(const step::Kind& kind, const Operands& operands, const Spec& spec,
                           std::span<const Region> angles);

/// Copies or adds some stripes of `in` to some of `out`, which has as many runs.
op::EachRow move_stripes(const Operand& in, const Stripes& from, const Operand& out,
                         const Stripes& to, bool adds = false);

/// All of each run.
inline Stripes whole_runs(int64_t length) {
  return {length, {0, length}};
}

/// Where a joined value has what came from one input.
Stripes stripes_of(const step::Join& join, int input);

/// Of one token. `operands.last` holds the scores, unless there is a weight.
rule::Reweigh reweigh_rule(const step::Reweigh& step, const Operands& operands);

}  // namespace shardfit
