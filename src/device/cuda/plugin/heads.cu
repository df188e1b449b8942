// The per-head matmul for a few rows (MLA weight absorption). Each head has its own rows of the
// weight. In both kernels, neighbouring threads read neighbouring columns of the weight.

#include "device/cuda/plugin/weights.cuh"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

/// One output of one head, for a few rows.
class HeadSums {
 public:
  static constexpr int kRows = gpu::kMaxGemvRows;

  static constexpr int64_t count(const call::HeadProduct& product) {
    return ceil_div(product.rows, kRows) * product.heads *
           product.form.outputs(product.weight.matrix.columns);
  }

  __device__ HeadSums(const call::HeadProduct& product, int64_t index)
      : product_(product),
        inputs_(product.form.inputs(product.weight.matrix.columns)),
        outputs_(product.form.outputs(product.weight.matrix.columns)),
        output_(static_cast<int>(index % outputs_)),
        head_(index / outputs_ % product.heads),
        first_row_(index / outputs_ / product.heads * kRows) {}

  __device__ int output() const { return output_; }
  __device__ AnyRow weight_row(int row) const {
    return {product_.weight, static_cast<int>(product_.form.of(head_).begin) + row};
  }
  __device__ int true_column(int stored) const {
    return product_.weight.order == nullptr ? stored : product_.weight.order[stored];
  }

  __device__ void add(int input, float weight) {
    for_each_row(
        [&](int row, int64_t run) { sums_[row] += weight * product_.in[run * inputs_ + input]; });
  }
  __device__ void sum_over_warp() {
    for_each_row([&](int row, int64_t /*run*/) { sums_[row] = warp_reduce(sums_[row], Sum()); });
  }
  __device__ void write(int column) const {
    for_each_row([&](int row, int64_t run) {
      float& out = product_.out[run * outputs_ + column];
      out = (product_.adds ? out : 0) + sums_[row];
    });
  }

 private:
  template <typename Visit>
  __device__ void for_each_row(const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (first_row_ + row < product_.rows) visit(row, (first_row_ + row) * product_.heads + head_);
    }
  }

  const call::HeadProduct& product_;
  int64_t inputs_;
  int64_t outputs_;
  int output_;
  int64_t head_;
  int64_t first_row_;
  float sums_[kRows] = {};
};

// A warp computes one output.
__global__ void multiply_heads(const __grid_constant__ call::HeadProduct product) {
  if (warp_in_grid() >= HeadSums::count(product)) return;
  HeadSums sums(product, warp_in_grid());
  const AnyRow row = sums.weight_row(sums.output());
  for (int i = lane(); i < product.weight.matrix.columns; i += kLanes) {
    sums.add(sums.true_column(i), row.load(i));
  }
  sums.sum_over_warp();
  if (lane() == 0) sums.write(sums.output());
}

// A thread computes one output.
__global__ void multiply_heads_transposed(const __grid_constant__ call::HeadProduct product) {
  for_each_item(HeadSums::count(product), [&](int64_t index) {
    HeadSums sums(product, index);
    for (int row = 0; row < product.form.rows.size(); ++row) {
      sums.add(row, sums.weight_row(row).load(sums.output()));
    }
    sums.write(sums.true_column(sums.output()));
  });
}

}  // namespace

cudaError_t launch(const call::HeadProduct& product, cudaStream_t stream) {
  const int64_t count = HeadSums::count(product);
  return product.form.transposed
             ? start(multiply_heads_transposed, grid_for_items(count), stream, product)
             : start(multiply_heads, grid_for_warps(count), stream, product);
}

}  // namespace shardfit::cuda
