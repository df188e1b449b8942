#pragma once

#include "base/json.h"
#include "device/rules.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

/// Refuses numbers out of range, and flags that contradict each other.
void check_options(const FinetuneOptions& options, bool has_adapter);

/// What AdamW does at each step, from 1. The rates are those of transformers' schedules.
class Schedule {
 public:
  Schedule(const FinetuneOptions& options, int64_t steps);

  int64_t steps() const { return steps_; }
  double learning_rate(int64_t step) const;
  /// Without its arrays.
  rule::Adam update(int64_t step, double gradient_norm) const;
  /// All that decides the updates. At a constant rate, the number of steps does not.
  Json identity() const;
  /// What a run with another identity is said to have. Saved states hold these words as a key.
  static constexpr const char* kDifference = "other settings of the optimizer or its schedule";
  static bool differ_only_in_steps(const Json& identity, const Json& other);

 private:
  const FinetuneOptions& options_;
  int64_t steps_;
  double peak_;
};

}  // namespace shardfit::train
