#pragma once

#include <optional>

#include "calibrate/block_weights.h"
#include "calibrate/hessian.h"
#include "calibrate/legs.h"
#include "calibrate/samples.h"

namespace shardfit {

/// Whether the leg ends at the model's last linear layer before the head, and its outputs are added
/// to what the final norm reads.
bool feeds_head(const Leg& leg, const Description& model);

/// What errors in the last hidden state cost, factored. A few directions tell tokens apart far
/// more than the rest. All ranks call it together; there is none without two tokens in a row.
std::optional<Hessian> head_metric(const Description& model, BlockWeights& weights,
                                   const Samples& samples, const Crew& crew);

}  // namespace shardfit
