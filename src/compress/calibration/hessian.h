// The Hessian of a linear layer's inputs and its Cholesky factor, as GPTQ and SparseGPT use them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "compress/calibration/blas.h"
#include "compress/calibration/context.h"

namespace shardfit {

/// Holds H, the sum of x * transpose(x) over a layer's inputs, and its Cholesky factor in one
/// square matrix. H is above the diagonal, and the factor is on and below it.
class Hessian {
 public:
  /// Reads H from the upper triangle of `sum` [size, size], including the diagonal.
  Hessian(std::vector<float> sum, int64_t size, int64_t tokens);

  /// Factorizes H as L * transpose(L), after adding `dampening * (H_ii + median diagonal) / 2` to
  /// each H_ii. With `act_order`, the input channels are first sorted by ascending H_ii. If the
  /// dampening had to be raised for the factorization to succeed, returns the value used.
  std::optional<double> factorize(bool act_order, std::optional<double> dampening,
                                  const CalibrationContext& ctx);

  int64_t size() const { return size_; }
  // These describe the last `factorize`. Each column of `lower` is divided by its pivot.
  /// Returns the input channel at each position.
  std::span<const int32_t> permutation() const { return permutation_; }
  blas::ConstView lower() const { return {matrix_.data(), size_}; }
  /// Returns L_ii. An error e at this position adds (pivot * e)^2 to the loss.
  float pivot(int64_t position) const { return pivots_[position]; }

 private:
  void fill_lower(double dampening, const CalibrationContext& ctx);
  bool cholesky(const CalibrationContext& ctx);

  std::vector<float> matrix_;
  int64_t size_;
  int64_t tokens_;
  std::vector<float> diagonal_;
  std::vector<int32_t> permutation_;
  std::vector<float> pivots_;
  std::optional<std::pair<bool, double>> factored_with_;
  std::optional<double> raised_dampening_;
};

}  // namespace shardfit
