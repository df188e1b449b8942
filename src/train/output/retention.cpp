#include "train/output/retention.h"

#include <algorithm>
#include <cmath>

namespace shardfit::train {
namespace {

double ratio_or_zero(double part, double whole) {
  return whole > 0 ? part / whole : 0;
}

}  // namespace

void for_each_row_sample(const Matrix& matrix,
                         const std::function<void(Range, double weight)>& visit,
                         std::optional<int64_t> rows_per_range) {
  constexpr int64_t kRuns = 8;
  constexpr int64_t kRunFloats = 8192;
  const int64_t run_rows =
      rows_per_range.value_or(std::max<int64_t>(1, kRunFloats / matrix.columns));
  for (int64_t run = 0; run < kRuns; ++run) {
    const Range share = even_part(matrix.rows, 1, run, kRuns);
    if (share.empty()) continue;
    const Range rows = share.intersect({0, share.begin + run_rows});
    visit(rows, static_cast<double>(share.size()) / static_cast<double>(rows.size()));
  }
}

void UpdateRetention::add(std::span<const float> before, std::span<const float> after,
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

double UpdateRetention::kept_share() const {
  return 1 + ratio_or_zero(products_, squared_change_);
}

double UpdateRetention::kept_share_deviation() const {
  return ratio_or_zero(std::sqrt(squared_products_), squared_change_);
}

double UpdateRetention::error_over_change() const {
  return std::sqrt(ratio_or_zero(squared_error_, squared_change_));
}

double UpdateRetention::error_over_weights() const {
  return std::sqrt(ratio_or_zero(squared_error_, squared_weights_));
}

double UpdateRetention::change_over_weights() const {
  return std::sqrt(ratio_or_zero(squared_change_, squared_weights_));
}

}  // namespace shardfit::train
