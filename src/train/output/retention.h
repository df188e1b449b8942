// Measures how much of a training update survives downcasting or quantizing the weights.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "quant/matrix.h"

namespace shardfit::train {

/// Visits row ranges sampled evenly from a matrix. `weight` is the number of rows that each sampled
/// row represents.
void for_each_row_sample(const Matrix& matrix,
                         const std::function<void(Range, double weight)>& visit,
                         std::optional<int64_t> rows_per_range = std::nullopt);

class UpdateRetention {
 public:
  /// Adds the same weights before training, after training, and as they would be saved. A range
  /// that training did not change is ignored.
  void add(std::span<const float> before, std::span<const float> after,
           std::span<const float> saved, double weight);

  /// Returns the projection of the saved update onto the trained update. To first order, this is
  /// the fraction of the loss reduction that is kept.
  double kept_share() const;
  /// Returns the standard deviation of `kept_share` that rounding noise alone would cause.
  double kept_share_deviation() const;
  /// These three return ratios between the L2 norms of the rounding error, the update and the
  /// weights.
  double error_over_change() const;
  double error_over_weights() const;
  double change_over_weights() const;

 private:
  // Sums over the weights.
  double squared_change_ = 0;
  double squared_error_ = 0;
  double squared_weights_ = 0;
  double products_ = 0;  // Sum of error times update.
  double squared_products_ = 0;
};

}  // namespace shardfit::train
