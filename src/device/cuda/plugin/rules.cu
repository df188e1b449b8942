// Runs the shared formulas of the `rowwise` ops on a GPU, with one block for each row.

#include "device/cuda/plugin/elements.cuh"
#include "device/rule_formulas.h"
#include "device/step_formulas.h"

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
    return block_reduce(most, Largest());
  }

  __device__ static float exp(float x) { return expf(x); }
  __device__ static float from_f16(uint16_t bits) { return widen(Encoding::f16, bits); }
  __device__ static float from_bf16(uint16_t bits) { return widen(Encoding::bf16, bits); }
};

template <typename Rule>
__global__ void follow_rule(const __grid_constant__ Rule chosen) {
  rule::compute<BlockLanes>(chosen, blockIdx.x);
}

template <typename Rule>
cudaError_t start_rule(const Rule& chosen, cudaStream_t stream) {
  // Larger blocks could need more registers than a multiprocessor has.
  const Grid grid = grid_for_rows(chosen.rows(), std::min<int64_t>(chosen.width(), 1024));
  return start(follow_rule<Rule>, grid, stream, chosen);
}

}  // namespace

cudaError_t launch(const rule::Any& any, cudaStream_t stream) {
  return std::visit([&](const auto& chosen) { return start_rule(chosen, stream); }, any);
}

}  // namespace shardfit::cuda
