// Lets GPTQ measure the last linear layer's errors by their effect on the logits.
#pragma once

#include <optional>

#include "compress/calibration/block_weights.h"
#include "compress/calibration/hessian.h"
#include "compress/calibration/samples.h"
#include "compress/calibration/subgraph.h"

namespace shardfit {

/// Whether the subgraph ends at the last linear layer before the LM head, and that layer's output
/// is added to the residual stream that the final norm reads.
bool feeds_lm_head(const Subgraph& subgraph, const Graph& model);

/// Returns the factorized Hessian that gives the cost of an error in the last hidden state. Errors
/// in a few directions change the differences between logits far more than other errors do. All
/// ranks must call this together. Returns nullopt if no sample has two tokens.
std::optional<Hessian> lm_head_hessian(const Graph& model, BlockWeights& weights,
                                       const Samples& samples, const CalibrationContext& ctx);

}  // namespace shardfit
