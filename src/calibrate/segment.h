#pragma once

#include <map>
#include <span>
#include <vector>

#include "calibrate/block_weights.h"
#include "calibrate/crew.h"
#include "calibrate/legs.h"
#include "calibrate/samples.h"
#include "calibrate/spool.h"

namespace shardfit {

using Spools = std::map<ValueId, Spool>;

/// For running legs over samples of up to `context` tokens.
Sizing leg_sizing(int64_t context, const Strides& strides, int threads);
/// The most that a leg takes on a device, which is with its weights as they are stored.
uint64_t leg_bytes(const Description& model, const Leg& leg, const Sizing& sizing,
                   DeviceName device);

/// Brings a leg's weights, as they now are, to the crew's device, and fills the spools of its
/// outputs from those of its inputs. An output that is not finite is a CheckError.
void run_leg(const Description& model, const Leg& leg, BlockWeights& weights,
             const Samples& samples, Spools& spools, const Sizing& sizing, const Crew& crew);

}  // namespace shardfit
