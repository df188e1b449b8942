// Calibrates and compresses the experts of an MoE layer.
#pragma once

#include "compress/calibration/layer_compressor.h"
#include "compress/calibration/subgraph.h"

namespace shardfit {

/// Compresses each expert of an MoE node, calibrating it on the tokens routed to it. Each token is
/// scaled by its router weight.
void compress_experts(const Graph& model, const Node& node, const ActivationStores& stores,
                      BlockWeights& weights, LayerCompressor& compressor,
                      const CalibrationContext& ctx);

}  // namespace shardfit
