#pragma once

#include <vector>

#include "calibrate/legs.h"

namespace shardfit {

/// A leg as a model of its own, which receives its inputs and sends its outputs as a rank does. It
/// has only the leg's parameters and values, or a pass would take time by the square of the layers.
struct LegModel {
  Description part;
  std::vector<ParameterId> origins;  ///< Of the part's parameters, in the whole model.
};

LegModel model_of(const Description& model, const Leg& leg);

}  // namespace shardfit
