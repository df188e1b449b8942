// Calibrates and compresses the experts of an MoE layer.
#pragma once

#include "calibrate/segment.h"
#include "calibrate/treat.h"

namespace shardfit {

/// Compresses each expert of an MoE node, calibrating it on the tokens routed to it. Each token is
/// scaled by its router weight.
void treat_experts(const Graph& model, const Node& step, const Spools& spools,
                   BlockWeights& weights, Treater& treater, const Crew& crew);

}  // namespace shardfit
