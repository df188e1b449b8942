#pragma once

#include <memory>
#include <span>

#include "runtime/arena.h"
#include "runtime/weight_files.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Fills each arena's weights, and the spill file. Quantized weights are checked on the way, also
/// those that stay in the checkpoint. The host holds no more of them than `Staging` counts.
void load_weights(const Description& model, int threads, WeightFiles& files,
                  std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas,
                  const Reporter& reporter);

/// Looks for NaN and infinity in the weights that are not quantized, which loading does not check.
void check_plain_weights(const Description& model, const WeightFiles& files);

}  // namespace shardfit
