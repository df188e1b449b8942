// Measures how much of what training changed is left once the weights are rounded.
#pragma once

#include <functional>
#include <span>

#include "encoding/matrix.h"

namespace shardfit::train {

/// Visits runs of rows from all over a matrix. `weight` is the number of rows that each stands for.
void for_each_sample(const Matrix& matrix, const std::function<void(Range, double weight)>& visit);

class Retention {
 public:
  /// The same weights before training, after it, and as they would be saved. A run that training
  /// did not change counts for nothing.
  void add(std::span<const float> before, std::span<const float> after,
           std::span<const float> saved, double weight);

  /// The saved change, projected on the trained one. To first order, this is the share of the fall
  /// in loss that is kept.
  double kept_share() const;
  /// The standard deviation that chance alone gives `kept_share`.
  double kept_share_deviation() const;
  /// The norm of the rounding error, over that of the change or that of the weights.
  double error_over_change() const;
  double error_over_weights() const;
  double change_over_weights() const;

 private:
  // Sums over the weights.
  double squared_change_ = 0;
  double squared_error_ = 0;
  double squared_weights_ = 0;
  double products_ = 0;  // Of the error and the change.
  double squared_products_ = 0;
};

}  // namespace shardfit::train
