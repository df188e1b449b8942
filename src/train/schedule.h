// Validates the training options, and computes the learning rate and AdamW's scalars for each step.
#pragma once

#include "base/json.h"
#include "device/rowwise_ops.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

/// Throws if a number is out of range or two flags conflict.
void check_options(const FinetuneOptions& options, bool has_adapter);

/// The learning rate follows the schedules of transformers. Steps are counted from 1.
class OptimizerSchedule {
 public:
  OptimizerSchedule(const FinetuneOptions& options, int64_t steps);

  int64_t steps() const { return steps_; }
  double learning_rate(int64_t step) const;
  /// Returns the scalars of an AdamW step, including gradient clipping. The arrays are left unset.
  rowwise::AdamW adam_step(int64_t step, double gradient_norm) const;
  /// Returns every setting that affects the updates. With a constant learning rate, the number of
  /// steps is left out.
  Json identity() const;
  static constexpr const char* kIdentityKey = "optimizer";
  static bool differ_only_in_steps(const Json& identity, const Json& other);

 private:
  const FinetuneOptions& options_;
  int64_t steps_;
  double peak_learning_rate_;
};

}  // namespace shardfit::train
