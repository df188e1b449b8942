// Lets GPTQ measure the last linear layer's errors by their effect on the logits.
#pragma once

#include <optional>

#include "compress/calibration/block_weights.h"
#include "compress/calibration/hessian.h"
#include "compress/calibration/samples.h"
#include "compress/calibration/subgraph.h"

namespace shardfit {

/// Whether the subgraph ends at the last linear layer before the LM head. That layer's output must
/// also be added to the residual stream that the final norm reads.
bool feeds_lm_head(const Subgraph& subgraph, const Graph& model);

/// Returns a factorized Hessian that measures how much an error in the last hidden state changes
/// the differences between logits. A few directions of error matter far more than the rest. All
/// ranks must call this together. Returns nullopt if no sample has two tokens.
std::optional<Hessian> lm_head_hessian(const Graph& model, BlockWeights& weights,
                                       const Samples& samples, const CalibrationContext& ctx);

}  // namespace shardfit
