// Runs the shared formulas of the `rowwise` ops on a GPU, with one block for each row.

#include "device/cuda/plugin/elements.cuh"
#include "device/rowwise_forward.h"
#include "device/rowwise_training.h"

namespace shardfit::cuda {
namespace {

struct BlockLanes {
  template <typename T>
  __device__ static T* at(const Region& region) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<T*>(static_cast<uintptr_t>(region.buffer) + region.offset);
  }

  template <typename Visit>
  __device__ static void each(int64_t count, const Visit& visit) {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  template <typename Term>
  __device__ static float sum(int64_t count, const Term& term) {
    float total = 0;
    each(count, [&](int64_t i) { total += term(i); });
    return block_reduce(total, Sum());
  }

  template <typename Term>
  __device__ static float largest(int64_t count, const Term& term) {
    float most = -INFINITY;
    each(count, [&](int64_t i) { most = fmaxf(most, term(i)); });
    return block_reduce(most, Max());
  }

  __device__ static float exp(float x) { return expf(x); }
  __device__ static float from_f16(uint16_t bits) { return upcast(Encoding::f16, bits); }
  __device__ static float from_bf16(uint16_t bits) { return upcast(Encoding::bf16, bits); }
};

template <typename RowwiseOp>
__global__ void rowwise_kernel(const __grid_constant__ RowwiseOp operation) {
  rowwise::compute<BlockLanes>(operation, blockIdx.x);
}

template <typename RowwiseOp>
cudaError_t start_rowwise(const RowwiseOp& operation, cudaStream_t stream) {
  // Larger blocks could need more registers than a multiprocessor has.
  const Grid grid = grid_for_rows(operation.rows(), std::min<int64_t>(operation.width(), 1024));
  return start(rowwise_kernel<RowwiseOp>, grid, stream, operation);
}

}  // namespace

cudaError_t launch(const rowwise::Any& rowwise_op, cudaStream_t stream) {
  return std::visit([&](const auto& operation) { return start_rowwise(operation, stream); },
                    rowwise_op);
}

}  // namespace shardfit::cuda
