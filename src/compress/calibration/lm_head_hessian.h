// Weights GPTQ's errors in the last linear layer by their effect on the logits.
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

/// Returns the factorized Hessian that prices errors in the last hidden state. A few directions
/// separate tokens far more than the rest. All ranks must call this together. Returns nullopt if no
/// sample has two tokens.
std::optional<Hessian> lm_head_hessian(const Graph& model, BlockWeights& weights,
                                       const Samples& samples, const CalibrationContext& ctx);

}  // namespace shardfit
