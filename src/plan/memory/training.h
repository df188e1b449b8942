// Counts the memory of training: optimizer state, saved activations and the backward pass's
// buffers.
#pragma once

#include <vector>

#include "plan/memory/memory_profile.h"

namespace shardfit {

/// Returns the configurations to try for training, from the fastest to the smallest in memory.
std::vector<RuntimeConfig> training_configs(RuntimeConfig config);

/// The layout of one trained weight on one rank. It has four float arrays of equal length: the
/// rank's shard of the weight, the gradients, `exp_avg` and `exp_avg_sq`. After them come the
/// partial sums for the gradient norm, one per `kElementwiseChunk` gradients.
struct OptimizerStateLayout {
  static constexpr int kArrays = 4;

  OptimizerStateLayout(const Parameter& parameter, int fsdp_world_size);

  /// Returns the elements that belong to `rank`. The range may be empty.
  Range shard_range(int rank) const {
    return Range{rank, rank + 1}.scaled(floats).intersect({0, elements});
  }
  uint64_t array_bytes() const { return floats * sizeof(float); }
  uint64_t sum_bytes() const;
  uint64_t bytes() const { return kArrays * array_bytes() + sum_bytes(); }

  int64_t elements;
  int64_t floats;  ///< Length of each array.
};

/// The sizes in bytes of the buffers that every device needs in training, in addition to the inputs
/// of a forward call.
struct TrainingInputs {
  TrainingInputs(const Graph& model, const RuntimeConfig& config);

  uint64_t total() const { return cache + angles + ones + vector + 2 * (indices + targets); }

  uint64_t cache = 0;   ///< KV cache of one layer. The layers use it in turn.
  uint64_t angles = 0;  ///< Inverse RoPE angles, for the backward pass.
  uint64_t ones = 0;    ///< A vector of ones, to sum rows with a matmul.
  uint64_t vector = 0;  ///< A norm's weight or the attention sinks, as floats.
  /// An array of top-k indices per token. The MoE backward pass needs two of them.
  uint64_t indices = 0;
  uint64_t targets = 0;  ///< Target tokens. The losses need a buffer of the same size.
};

/// Turns the memory profile of a forward call into that of training. In training, a streamed unit
/// is fetched whole, unless it is an embedding or holds experts.
void count_training(const Graph& model, MemoryProfile& profile);

}  // namespace shardfit
