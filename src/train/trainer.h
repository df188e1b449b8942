// Runs the forward and backward passes of a micro-batch, and accumulates the gradients.
#pragma once

#include <span>

#include "runtime/runner.h"
#include "train/dataset.h"
#include "train/lowering/tape_lowering.h"

namespace shardfit::train {

class Trainer {
 public:
  /// With a `teacher`, the loss is the KL divergence from the teacher instead of cross-entropy. The
  /// arguments must outlive this.
  Trainer(Executor& executor, OptimizerState& optimizer, Runner* teacher);

  /// Returns the loss summed over all targets. Accumulates the gradients of `scale * loss`.
  double accumulate(std::span<const Example> examples, float scale);

 private:
  /// Each example must have one sequence. The number of examples must not exceed the batch size.
  double run_batch(std::span<const Example> examples, float scale);
  void set_batch(std::span<const Example> examples);
  double run_lm_head(const UnitPass& pass, TapeLowering& lowering,
                     std::span<const Example> examples);

  Executor& executor_;
  OptimizerState& optimizer_;
  Runner* teacher_;
  BatchShape batch_;
};

}  // namespace shardfit::train
