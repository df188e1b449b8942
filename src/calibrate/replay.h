// Migrates a resume state saved by release 0.1.0, which tokenized some data sets differently.
#pragma once

#include "calibrate/pass.h"
#include "calibrate/whole_runs.h"

namespace shardfit {

/// Reruns all samples through the finished blocks to recompute the next block's inputs. `written`
/// is the output so far. Only rank 0 calls this.
void replay_finished_blocks(const Pass& pass, const Subject& written, PassState& state);

}  // namespace shardfit
