// Builds the MLP or MoE half of a transformer block.

#pragma once

#include "model/graph/graph_builder.h"

namespace shardfit {

/// Appends the feed-forward half of `block`, and returns the hidden state that follows `x`. In an
/// MoE layer, this ends the block's unit and begins the experts' unit.
ActivationId feed_forward(GraphBuilder& builder, const std::string& block, ActivationId x,
                          const LayerConfig& layer);

}  // namespace shardfit
