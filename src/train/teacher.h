#pragma once

#include <span>
#include <vector>

#include "runtime/runner.h"
#include "train/examples.h"

namespace shardfit::train {

/// A loaded model's logits before each target of some examples, computed as they are asked for.
class Lesson {
 public:
  Lesson(Runner& teacher, std::span<const Example> examples)
      : teacher_(teacher), examples_(examples) {}

  /// Valid until the next call.
  std::span<const float> next();

 private:
  Runner& teacher_;
  std::span<const Example> examples_;
  std::vector<BatchToken> tokens_;
  std::span<const BatchToken> unfed_;
  Range outputs_;  // Of the last call, those not yet given.
};

}  // namespace shardfit::train
