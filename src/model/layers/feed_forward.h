// Builds the MLP or MoE sublayer of a transformer block.

#pragma once

#include "model/graph/graph_builder.h"

namespace shardfit {

/// Appends the feed-forward sublayer of `block` on `x`, and returns its sum with `residual`. In an
/// MoE layer, this ends the block's unit and begins the experts' unit.
ActivationId feed_forward(GraphBuilder& builder, const std::string& block, ActivationId x,
                          ActivationId residual, const LayerConfig& layer);

}  // namespace shardfit
