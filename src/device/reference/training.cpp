// Reference kernels for GEMM and the row-wise ops.

#include <algorithm>
#include <cmath>
#include <vector>

#include "device/reference/kernels.h"
#include "device/rowwise_forward.h"
#include "device/rowwise_training.h"

namespace shardfit::reference {
namespace {

struct ScalarLanes : HostLanes {
  static void each(int64_t count, const auto& visit) {
    for (int64_t i = 0; i < count; ++i) visit(i);
  }
  static float sum(int64_t count, const auto& term) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return static_cast<float>(total);
  }
  static float largest(int64_t count, const auto& term) {
    float high = -INFINITY;
    for (int64_t i = 0; i < count; ++i) high = std::max(high, term(i));
    return high;
  }
  static float exp(float x) { return std::exp(x); }
};

float& element_of(const op::StridedMatrix& matrix, int64_t batch_index, int64_t row,
                  int64_t column) {
  return host_address<float>(matrix.region)[matrix.index(batch_index, row, column)];
}

}  // namespace

void run_op(const op::Gemm& gemm, const HostCall& /*call*/) {
  for (int64_t batch_index = 0; batch_index < gemm.batch; ++batch_index) {
    std::vector<double> sums(gemm.m * gemm.n);
    for (int64_t k = 0; k < gemm.k; ++k) {
      std::vector<float> right(gemm.n);
      if (gemm.weight) right = decoded_row(*gemm.weight, k);
      for (int64_t column = 0; !gemm.weight && column < gemm.n; ++column) {
        right[column] = element_of(gemm.right, batch_index, k, column);
      }
      for (int64_t row = 0; row < gemm.m; ++row) {
        const double left = element_of(gemm.left, batch_index, row, k);
        for (int64_t column = 0; column < gemm.n; ++column) {
          sums[row * gemm.n + column] += left * right[column];
        }
      }
    }
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      float& out = element_of(gemm.out, batch_index, i / gemm.n, i % gemm.n);
      out = static_cast<float>(gemm.accumulate ? out + sums[i] : sums[i]);
    }
  }
}

void run_op(const rowwise::Any& any, const HostCall& /*call*/) {
  std::visit(
      [](const auto& typed) {
        for (int64_t row = 0; row < typed.rows(); ++row) rowwise::compute<ScalarLanes>(typed, row);
      },
      any);
}

}  // namespace shardfit::reference
