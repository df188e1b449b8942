// Builds the MLP or MoE half of a transformer block.

#pragma once

#include "model/step_writer.h"

namespace shardfit {

/// Appends the feed-forward half of `block`, and returns the hidden state that follows `x`. In an
/// MoE layer, this ends the block's unit and begins the experts' unit.
ValueId feed_forward(StepWriter& writer, const std::string& block, ValueId x,
                     const LayerSpec& layer);

}  // namespace shardfit
