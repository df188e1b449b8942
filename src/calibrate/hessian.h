#pragma once

#include <optional>
#include <span>
#include <vector>

#include "calibrate/blas.h"
#include "calibrate/crew.h"

namespace shardfit {

/// The sum of x * transpose(x) over a layer's inputs, and its Cholesky factor, in one square: the
/// sum lies above the diagonal, and the factor on and below it.
class Hessian {
 public:
  /// Takes the upper triangle of `square`, with its diagonal.
  Hessian(std::vector<float> square, int64_t size, int64_t tokens);

  /// Factors it as L * transpose(L), with `dampening` times the mean of an input's own square and
  /// the median one added to the first. With `reorders`, the inputs are in rising order of that
  /// square. Returns the dampening that it had to be raised to, if any.
  std::optional<double> factor(bool reorders, std::optional<double> dampening, const Crew& crew);

  int64_t size() const { return size_; }
  // Of the last `factor`, whose columns are each divided by their pivot.
  /// The input at each place.
  std::span<const int32_t> order() const { return order_; }
  blas::In lower() const { return {square_.data(), size_}; }
  /// An error at a place costs its square times that of this.
  float pivot(int64_t place) const { return pivots_[place]; }

 private:
  void fill_lower(double dampening, const Crew& crew);
  bool factor_lower(const Crew& crew);

  std::vector<float> square_;
  int64_t size_;
  int64_t tokens_;
  std::vector<float> diagonal_;
  std::vector<int32_t> order_;
  std::vector<float> pivots_;
  std::optional<std::pair<bool, double>> factored_;
  std::optional<double> raised_;
};

}  // namespace shardfit
