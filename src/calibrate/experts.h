#pragma once

#include "calibrate/segment.h"
#include "calibrate/treat.h"

namespace shardfit {

/// Compresses each expert of a step for the tokens that chose it, each by the weight of its choice.
void treat_experts(const Description& model, const Step& step, const Spools& spools,
                   BlockWeights& weights, Treater& treater, const Crew& crew);

}  // namespace shardfit
