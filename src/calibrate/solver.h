#pragma once

#include <span>

#include "calibrate/grid.h"
#include "calibrate/statistics.h"
#include "compress/treatment.h"

/// Each of these changes a weight, which has a row for each output, in place. All ranks call them
/// together and share the rows, and the result depends on neither their number nor the threads'.
namespace shardfit {

/// What each thread allocates.
uint64_t solver_thread_bytes(int64_t inputs);

/// For SparseGPT, the Hessian must have been factored with its inputs in their own order.
void prune(std::span<float> weight, const Pruning& pruning, const Statistics& inputs,
           const Crew& crew);

/// Both have been factored.
struct Metrics {
  /// With it, the rest of a row makes up for each weight's error. That is GPTQ.
  const Hessian* inputs = nullptr;
  /// With it too, later rows make up for earlier ones. Every rank then solves all, on one thread.
  const Hessian* outputs = nullptr;
};

/// Replaces each weight, times its input's `stretch`, with a level of the grid.
void round_to_levels(std::span<float> weight, std::span<const float> stretch, const Grid& grid,
                     const Metrics& metrics, bool keeps_zeros, const Crew& crew);

}  // namespace shardfit
