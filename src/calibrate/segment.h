// Runs one subgraph over all calibration samples on a device.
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

using Spools = std::map<ActivationId, Spool>;

/// Returns the runtime configuration for samples of up to `context` tokens.
RuntimeConfig leg_sizing(int64_t context, const Strides& strides, int threads);
/// Returns the peak device memory of a subgraph, which it reaches with unquantized weights.
uint64_t leg_bytes(const Graph& model, const Leg& leg, const RuntimeConfig& sizing,
                   DeviceName device);

/// Uploads the subgraph's current weights to the device, and fills its output stores from its input
/// stores. Throws CheckError if an output is not finite.
void run_leg(const Graph& model, const Leg& leg, BlockWeights& weights, const Samples& samples,
             Spools& spools, const RuntimeConfig& sizing, const Crew& crew);

}  // namespace shardfit
