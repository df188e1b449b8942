// Brings a state that release 0.1.0 saved up to the tokens that its samples have now.
#pragma once

#include "calibrate/pass.h"
#include "calibrate/whole_runs.h"

namespace shardfit {

/// Keeps the finished blocks, and runs all samples through them again for the next block's inputs.
/// `written` is the output so far. Rank 0 does this alone.
void replay_finished_blocks(const Pass& pass, const Subject& written, PassState& state);

}  // namespace shardfit
