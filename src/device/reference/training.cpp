// Reference kernels for GEMM and the row-wise ops.

#include <algorithm>
#include <cmath>
#include <vector>

#include "device/host_lanes.h"
#include "device/reference/steps.h"
#include "device/rule_formulas.h"
#include "device/step_formulas.h"

namespace shardfit::reference {
namespace {

struct OneLane : HostLanes {
  static void each(int64_t count, const auto& visit) {
    for (int64_t i = 0; i < count; ++i) visit(i);
  }
  static float sum(int64_t count, const auto& term) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return static_cast<float>(total);
  }
  static float largest(int64_t count, const auto& term) {
    float most = -INFINITY;
    for (int64_t i = 0; i < count; ++i) most = std::max(most, term(i));
    return most;
  }
  static float exp(float x) { return std::exp(x); }
};

float& element_of(const op::Strided& matrix, int64_t item, int64_t row, int64_t column) {
  return host_address<float>(matrix.region)[matrix.index(item, row, column)];
}

}  // namespace

void multiply(const op::Multiply& product) {
  for (int64_t item = 0; item < product.batch; ++item) {
    std::vector<double> sums(product.rows * product.columns);
    for (int64_t k = 0; k < product.depth; ++k) {
      std::vector<float> right(product.columns);
      if (product.weight) right = decoded_row(*product.weight, k);
      for (int64_t column = 0; !product.weight && column < product.columns; ++column) {
        right[column] = element_of(product.right, item, k, column);
      }
      for (int64_t row = 0; row < product.rows; ++row) {
        const double left = element_of(product.left, item, row, k);
        for (int64_t column = 0; column < product.columns; ++column) {
          sums[row * product.columns + column] += left * right[column];
        }
      }
    }
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      float& out = element_of(product.out, item, i / product.columns, i % product.columns);
      out = static_cast<float>(product.adds ? out + sums[i] : sums[i]);
    }
  }
}

void follow(const rule::Any& any) {
  std::visit(
      [](const auto& chosen) {
        for (int64_t row = 0; row < chosen.rows(); ++row) rule::compute<OneLane>(chosen, row);
      },
      any);
}

}  // namespace shardfit::reference
