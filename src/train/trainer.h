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
  Trainer(TrainExecutor& executor, OptimizerState& optimizer, Runner* teacher);

  /// Returns the loss summed over all targets, and adds `scale` times its gradient to the
  /// gradients.
  double accumulate(std::span<const Example> examples, float scale);

 private:
  /// Each example must have one sequence, and their number must not exceed the batch size.
  double run_batch(std::span<const Example> examples, float scale);
  void send_inputs(std::span<const Example> examples);
  void transfer_activation(ActivationId activation, int from_unit, int to_unit);
  void run_unit(int unit, const std::vector<Tape::TapeNode>& tape_nodes, bool is_backward);
  double run_lm_head(std::span<const Example> examples);

  TrainExecutor& executor_;
  OptimizerState& optimizer_;
  Runner* teacher_;
  Tape tape_;
  KvSlots sequences_;
  ForwardBatch inputs_;
  BatchShape batch_;
};

}  // namespace shardfit::train
