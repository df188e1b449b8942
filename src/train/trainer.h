#pragma once

#include <span>

#include "runtime/runner.h"
#include "train/examples.h"
#include "train/moves.h"

namespace shardfit::train {

/// Takes batches forward and back through a model.
class Trainer {
 public:
  /// With a `teacher`, the loss is the KL divergence from it. All three must outlive this.
  Trainer(Site& site, Learned& learned, Runner* teacher);

  /// Adds `scale` times the gradient of the sum of the targets' losses, and returns that sum.
  double accumulate(std::span<const Example> examples, float scale);

 private:
  /// Each example has one sequence, and they are at most a batch.
  double run_batch(std::span<const Example> examples, float scale);
  void send_inputs(std::span<const Example> examples);
  void hand_over(ValueId value, int from_unit, int to_unit);
  void run_unit(int unit, const std::vector<Tape::Move>& moves, bool is_backward);
  double run_head(std::span<const Example> examples);

  Site& site_;
  Learned& learned_;
  Runner* teacher_;
  Tape tape_;
  Sequences sequences_;
  CallInputs inputs_;
  BatchShape batch_;
};

}  // namespace shardfit::train
