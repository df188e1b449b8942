#pragma once

#include "model/step_writer.h"

namespace shardfit {

/// Writes the second half of `block`, from the hidden state `x` to the next. With experts, that
/// ends the block's unit and begins theirs.
ValueId feed_forward(StepWriter& writer, const std::string& block, ValueId x,
                     const LayerSpec& layer);

}  // namespace shardfit
