#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// Steps of a block that run over all samples, up to layers that are then compressed. So each layer
/// sees the inputs that the compressed ones before it give, and no step runs twice.
struct Leg {
  std::vector<const Step*> steps;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;  ///< What later legs, or the next block, need of it.
  std::vector<ValueId> spent;    ///< What they need no more.
  /// The linear steps that read one value, or the step of the experts. The last leg has none.
  std::vector<const Step*> layers;
  /// The step that gives that value, if nothing else reads it.
  const Step* producer = nullptr;
};

/// `units` are those of one block, and later ones read `passed_on`. Lookups in tables are left out.
/// A leg ends before each run of layers for which `stops_at` holds.
std::vector<Leg> legs_of(const Description& model, Range units, std::span<const ValueId> passed_on,
                         const std::function<bool(const Leg&)>& stops_at);

/// The units of each block. The first also has those before it.
std::vector<Range> blocks_of(const Description& model);
/// The most floats that a block hands on for each token.
int64_t widest_handover(const Description& model);

/// The steps that look up tokens or positions, which are done before any leg.
std::vector<const Step*> lookups_of(const Description& model);

/// The matrices of some linear steps, or of the experts.
std::vector<ParameterId> matrices_of(std::span<const Step* const> layers);

}  // namespace shardfit
