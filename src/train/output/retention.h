// Measures how much of a training update survives downcasting or quantizing the weights.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace shardfit::train {

class UpdateRetention {
 public:
  /// Adds three versions of a range of weights: before training, after training, and as saved. A
  /// range that training did not change is ignored.
  void add(std::span<const float> before, std::span<const float> after,
           std::span<const float> saved, double weight) {
    if (std::ranges::equal(before, after)) return;
    for (size_t i = 0; i < after.size(); ++i) {
      const double change = double{after[i]} - before[i];
      const double error = double{saved[i]} - after[i];
      const double product = weight * error * change;
      squared_change_ += weight * change * change;
      squared_error_ += weight * error * error;
      squared_weights_ += weight * after[i] * after[i];
      products_ += product;
      squared_products_ += product * product;
    }
  }

  /// Returns the projection of the saved update onto the trained update. To first order, this is
  /// the fraction of the loss reduction that is kept.
  double kept_share() const { return 1 + ratio(products_, squared_change_); }
  /// Returns the standard deviation of `kept_share` that rounding noise alone would cause.
  double kept_share_deviation() const {
    return ratio(std::sqrt(squared_products_), squared_change_);
  }
  // These return ratios between the L2 norms of the rounding error, the update and the weights.
  double error_over_change() const { return std::sqrt(ratio(squared_error_, squared_change_)); }
  double error_over_weights() const { return std::sqrt(ratio(squared_error_, squared_weights_)); }
  double change_over_weights() const { return std::sqrt(ratio(squared_change_, squared_weights_)); }

 private:
  static double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

  // Sums over the weights.
  double squared_change_ = 0;
  double squared_error_ = 0;
  double squared_weights_ = 0;
  double products_ = 0;  // Sum of error times update.
  double squared_products_ = 0;
};

}  // namespace shardfit::train
