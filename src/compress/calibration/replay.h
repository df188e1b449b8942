// Continues a saved run whose samples have changed, as they can after an upgrade.
#pragma once

#include "compress/calibration/full_model.h"
#include "compress/calibration/pass.h"

namespace shardfit {

/// Reruns all samples through the finished blocks to recompute the next block's inputs. `written`
/// is the output so far. Only rank 0 calls this.
void replay_finished_blocks(const CalibrationPass& pass, const CalibrationModel& written,
                            CalibrationState& state);

}  // namespace shardfit
