#include "compress/calibration/hessian.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardfit {

Hessian::Hessian(std::vector<float> sum, int64_t size, int64_t tokens)
    : matrix_(std::move(sum)),
      size_(size),
      tokens_(tokens),
      diagonal_(size),
      permutation_(size),
      pivots_(size) {
  for (int64_t i = 0; i < size; ++i) diagonal_[i] = matrix_[i * size + i];
}

// Dampening is proportional to each channel's own diagonal entry and to the median entry. With the
// mean, one outlier channel would swamp all the others.
void Hessian::fill_lower(double dampening, const CalibrationContext& ctx) {
  std::vector<float> sorted = diagonal_;
  std::ranges::sort(sorted);
  const float median = std::max({sorted[size_ / 2], sorted.back() * 1e-9F, 1e-30F});
  ctx.parallel_for(size_, [&](int64_t row) {
    const int64_t a = permutation_[row];
    for (int64_t column = 0; column < row; ++column) {
      const int64_t b = permutation_[column];
      matrix_[row * size_ + column] = matrix_[std::min(a, b) * size_ + std::max(a, b)];
    }
    // A channel that is always zero does not affect the others.
    const float own = diagonal_[a] > 0 ? diagonal_[a] : median * 1e-2F;
    matrix_[row * size_ + row] = own + static_cast<float>(dampening) * (own + median) / 2;
  });
}

bool Hessian::cholesky(const CalibrationContext& ctx) {
  constexpr int64_t kTile = 128;
  const blas::View all{matrix_.data(), size_};
  for (int64_t row = 0; row < size_; ++row) pivots_[row] = *all.at(row, row);
  for (int64_t first = 0; first < size_; first += kTile) {
    const int64_t width = std::min(kTile, size_ - first);
    const int64_t next = first + width;
    if (!blas::cholesky(width, all.from(first, first))) return false;
    const int64_t tiles = ceil_div(size_ - next, kTile);
    const auto rows_of = [&](int64_t tile) {
      const int64_t begin = next + (tiles - 1 - tile) * kTile;  // Longest rows first.
      return Range{begin, std::min(begin + kTile, size_)};
    };
    ctx.parallel_for(tiles, [&](int64_t tile) {
      const Range rows = rows_of(tile);
      blas::solve_triangular(rows.size(), width, all.from(first, first),
                             all.from(rows.begin, first));
    });
    ctx.parallel_for(tiles, [&](int64_t tile) {
      const Range rows = rows_of(tile);
      const blas::ConstView panel = all.from(rows.begin, first);
      blas::add_gemm_nt({rows.size(), rows.begin - next, width}, -1, panel, all.from(next, first),
                        all.from(rows.begin, next));
      // The upper half of a diagonal tile holds H, so only its lower half may be updated.
      std::vector<float> corner(kTile * kTile);
      blas::add_gemm_nt({rows.size(), rows.size(), width}, 1, panel, panel, {corner.data(), kTile});
      for (int64_t row = 0; row < rows.size(); ++row) {
        float* to = all.at(rows.begin + row, rows.begin);
        for (int64_t column = 0; column <= row; ++column)
          to[column] -= corner[row * kTile + column];
      }
    });
  }
  for (int64_t row = 0; row < size_; ++row) {
    // A squared pivot below this fraction of its diagonal entry is only rounding noise.
    constexpr float kMinPivotRatio = 1e-5F;
    const float pivot = *all.at(row, row);
    if (!(pivot * pivot > kMinPivotRatio * pivots_[row])) return false;
    pivots_[row] = pivot;
  }
  ctx.parallel_for(size_, [&](int64_t row) {
    for (int64_t column = 0; column <= row; ++column) *all.at(row, column) /= pivots_[column];
  });
  return true;
}

std::optional<double> Hessian::factorize(bool act_order, std::optional<double> dampening,
                                         const CalibrationContext& ctx) {
  // The default dampening is higher with few tokens, whose correlations are partly chance.
  const double requested = dampening.value_or(
      0.02 + 0.6 * std::min(1.0, static_cast<double>(size_) / static_cast<double>(tokens_)));
  if (factored_with_ == std::pair(act_order, requested)) return raised_dampening_;
  std::iota(permutation_.begin(), permutation_.end(), 0);
  if (act_order)
    std::ranges::stable_sort(permutation_, {}, [&](int32_t input) { return diagonal_[input]; });
  raised_dampening_.reset();
  for (fill_lower(requested, ctx); !cholesky(ctx); fill_lower(*raised_dampening_, ctx)) {
    raised_dampening_ = std::max(0.01, 10 * raised_dampening_.value_or(requested));
    if (*raised_dampening_ > 1e6)
      fail<CheckError>("a Hessian cannot be factored, though it is finite");
  }
  factored_with_ = {act_order, requested};
  return raised_dampening_;
}

}  // namespace shardfit
