// Runs one subgraph over all calibration samples on a device.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "compress/calibration/activation_store.h"
#include "compress/calibration/block_weights.h"
#include "compress/calibration/context.h"
#include "compress/calibration/samples.h"
#include "compress/calibration/subgraph.h"

namespace shardfit {

using ActivationStores = std::map<ActivationId, ActivationStore>;

/// Returns the runtime configuration for samples of up to `context` tokens.
RuntimeConfig subgraph_runtime_config(int64_t context, const BatchSizes& batch_sizes, int threads);
/// Returns the peak device memory of a subgraph, which it reaches with unquantized weights.
uint64_t subgraph_bytes(const Graph& model, const Subgraph& subgraph,
                        const RuntimeConfig& runtime_config, DeviceName device);

/// Uploads the subgraph's current weights to the device, and fills its output stores from its input
/// stores. Throws CheckError if an output is not finite.
void run_subgraph(const Graph& model, const Subgraph& subgraph, BlockWeights& weights,
                  const Samples& samples, ActivationStores& stores,
                  const RuntimeConfig& runtime_config, const CalibrationContext& ctx);

}  // namespace shardfit
