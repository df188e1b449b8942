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

  static constexpr int64_t count(const call::PerHeadMatmul& matmul) {
    return ceil_div(matmul.rows, kRows) * matmul.heads *
           matmul.head_rows.outputs(matmul.weight.matrix.columns);
  }

  __device__ HeadSums(const call::PerHeadMatmul& matmul, int64_t index)
      : matmul_(matmul),
        inputs_(matmul.head_rows.inputs(matmul.weight.matrix.columns)),
        outputs_(matmul.head_rows.outputs(matmul.weight.matrix.columns)),
        output_(static_cast<int>(index % outputs_)),
        head_(index / outputs_ % matmul.heads),
        first_row_(index / outputs_ / matmul.heads * kRows) {}

  __device__ int output() const { return output_; }
  __device__ GenericRow weight_row(int row) const {
    return {matmul_.weight, static_cast<int>(matmul_.head_rows.of(head_).begin) + row};
  }
  __device__ int true_column(int stored) const {
    return matmul_.weight.permutation == nullptr ? stored : matmul_.weight.permutation[stored];
  }

  __device__ void add(int input, float weight) {
    for_each_row(
        [&](int row, int64_t run) { sums_[row] += weight * matmul_.in[run * inputs_ + input]; });
  }
  __device__ void sum_over_warp() {
    for_each_row([&](int row, int64_t /*run*/) { sums_[row] = warp_reduce(sums_[row], Sum()); });
  }
  __device__ void write(int column) const {
    for_each_row([&](int row, int64_t run) {
      float& out = matmul_.out[run * outputs_ + column];
      out = (matmul_.accumulate ? out : 0) + sums_[row];
    });
  }

 private:
  template <typename Visit>
  __device__ void for_each_row(const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (first_row_ + row < matmul_.rows) visit(row, (first_row_ + row) * matmul_.heads + head_);
    }
  }

  const call::PerHeadMatmul& matmul_;
  int64_t inputs_;
  int64_t outputs_;
  int output_;
  int64_t head_;
  int64_t first_row_;
  float sums_[kRows] = {};
};

// A warp computes one output.
__global__ void per_head_matmul(const __grid_constant__ call::PerHeadMatmul matmul) {
  if (warp_in_grid() >= HeadSums::count(matmul)) return;
  HeadSums sums(matmul, warp_in_grid());
  const GenericRow row = sums.weight_row(sums.output());
  for (int i = lane(); i < matmul.weight.matrix.columns; i += kLanes) {
    sums.add(sums.true_column(i), row.load(i));
  }
  sums.sum_over_warp();
  if (lane() == 0) sums.write(sums.output());
}

// A thread computes one output.
__global__ void per_head_matmul_transposed(const __grid_constant__ call::PerHeadMatmul matmul) {
  for_each_item(HeadSums::count(matmul), [&](int64_t index) {
    HeadSums sums(matmul, index);
    for (int row = 0; row < matmul.head_rows.rows.size(); ++row) {
      sums.add(row, sums.weight_row(row).load(sums.output()));
    }
    sums.write(sums.true_column(sums.output()));
  });
}

}  // namespace

cudaError_t launch(const call::PerHeadMatmul& matmul, cudaStream_t stream) {
  const int64_t count = HeadSums::count(matmul);
  return matmul.head_rows.transposed
             ? start(per_head_matmul_transposed, grid_for_items(count), stream, matmul)
             : start(per_head_matmul, grid_for_warps(count), stream, matmul);
}

}  // namespace shardfit::cuda
