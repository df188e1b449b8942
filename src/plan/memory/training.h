// Counts the memory of training: optimizer state, saved activations and the backward pass's
// buffers.
#pragma once

#include <vector>

#include "plan/memory/memory_profile.h"

namespace shardfit {

/// Returns the configurations to try for training, from the fastest to the smallest in memory.
std::vector<RuntimeConfig> training_configs(RuntimeConfig config);

/// The layout of one trained weight on one rank. It has four float arrays of equal length: the
/// rank's shard of the weight, the gradients, `exp_avg` and `exp_avg_sq`. The partial sums for the
/// gradient norm come last. Each sum covers `kElementwiseChunk` gradients.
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

/// The sizes in bytes of the extra input buffers that every device needs in training.
struct TrainingInputs {
  TrainingInputs(const Graph& model, const RuntimeConfig& config);

  uint64_t total() const { return cache + angles + ones + vector + 2 * (indices + targets); }

  uint64_t cache = 0;   ///< KV cache of one layer. The layers use it in turn.
  uint64_t angles = 0;  ///< Inverse RoPE angles, for the backward pass.
  uint64_t ones = 0;    ///< A vector of ones, to sum rows with a matmul.
  uint64_t vector = 0;  ///< A norm's weight or the attention sinks, as floats.
  /// An array with each token's top-k indices. The MoE backward pass needs two such arrays.
  uint64_t indices = 0;
  uint64_t targets = 0;  ///< Target tokens. The losses need a buffer of the same size.
};

/// Converts `profile` from inference to training. Training streams in all weights of an offloaded
/// unit at once, except for embeddings and experts.
void count_training(const Graph& model, MemoryProfile& profile);

}  // namespace shardfit
