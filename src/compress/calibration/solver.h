// The GPTQ, SparseGPT and Wanda solvers.
#pragma once

#include <span>

#include "compress/calibration/quant_grid.h"
#include "compress/calibration/statistics.h"
#include "compress/recipe/layer_recipe.h"

/// Each solver changes a weight [outputs, inputs] in place. All ranks call the solver together, and
/// each rank solves a share of the rows. The result does not depend on the number of ranks or
/// threads.
namespace shardfit {

/// Returns the scratch memory that each solver thread allocates.
uint64_t solver_thread_bytes(int64_t inputs);

/// Prunes `weight`. For SparseGPT, the Hessian must have been factorized without `act_order`.
void prune(std::span<float> weight, const Pruning& pruning, const InputStatistics& inputs,
           const CalibrationContext& ctx);

/// The factorized Hessians for GPTQ. If `inputs` is null, weights are rounded to nearest (RTN).
struct GptqHessians {
  /// Enables GPTQ, in which the rest of a row compensates for each weight's rounding error.
  const Hessian* inputs = nullptr;
  /// Also lets later rows compensate for earlier rows. Every rank then solves the whole matrix on
  /// one thread.
  const Hessian* outputs = nullptr;
};

/// Multiplies each weight by its input channel's scale, and replaces it with a level of `grid`.
void round_to_grid(std::span<float> weight, std::span<const float> channel_scales,
                   const QuantGrid& grid, const GptqHessians& hessians, bool keeps_zeros,
                   const CalibrationContext& ctx);

}  // namespace shardfit
