// Computes the teacher's logits for knowledge distillation.
#pragma once

#include <span>
#include <vector>

#include "runtime/runner.h"
#include "train/dataset.h"

namespace shardfit::train {

/// Yields the teacher's logits for each target of the examples in order, computing them on demand.
class TeacherLogits {
 public:
  TeacherLogits(Runner& teacher, std::span<const Example> examples)
      : teacher_(teacher), examples_(examples) {}

  /// Returns the logits that predict the next target. They are valid until the next call.
  std::span<const float> next();

 private:
  Runner& teacher_;
  std::span<const Example> examples_;
  std::vector<BatchToken> tokens_;
  std::span<const BatchToken> remaining_tokens_;
  Range outputs_;  // Outputs of the last forward call that `next` has not returned.
};

}  // namespace shardfit::train
