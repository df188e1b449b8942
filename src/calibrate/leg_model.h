// Turns a subgraph into a graph of its own, which can be planned and lowered like a whole model.
#pragma once

#include <vector>

#include "calibrate/legs.h"

namespace shardfit {

/// A subgraph that receives its inputs and sends its outputs like a pipeline-parallel rank. It
/// holds only the subgraph's parameters and activations. Otherwise calibration would take time
/// quadratic in the number of layers.
struct LegModel {
  Graph part;
  std::vector<ParameterId> origins;  ///< Each parameter's id in the full model.
};

LegModel model_of(const Graph& model, const Leg& leg);

}  // namespace shardfit
