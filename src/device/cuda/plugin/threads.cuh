// Kernel launch helpers, and warp and block reductions. Grids and blocks are one-dimensional, a
// block is a whole number of warps, and all shared memory is dynamic.

#pragma once

#include <algorithm>

#include "device/cuda/plugin/launch.h"

namespace shardfit::cuda {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
};

/// Returns a grid for a kernel that uses `for_each_item`.
inline Grid grid_for_items(int64_t items) {
  constexpr int kThreads = 256;
  return {std::min<int64_t>(ceil_div(items, kThreads), 4096), kThreads};
}

inline Grid grid_for_warps(int64_t warps, int in_block = 4, size_t shared_bytes_each = 0) {
  return {ceil_div(warps, in_block), in_block * kLanes, in_block * shared_bytes_each};
}

/// Returns a grid with one block for each row, and the shared memory that `block_reduce` needs.
inline Grid grid_for_rows(int64_t rows, int64_t width) {
  const auto threads =
      static_cast<int>(std::min<int64_t>(round_up(ceil_div(width, 4), kLanes), 1024));
  return {rows, threads, kLanes * sizeof(uint64_t)};
}

template <typename Call>
cudaError_t start(void (*kernel)(Call), const Grid& grid, cudaStream_t stream, const Call& call) {
  if (grid.blocks == 0) return cudaSuccess;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, call);
}

extern __shared__ float4 dynamic_shared[];

template <typename T>
__device__ T* shared_memory() {
  return reinterpret_cast<T*>(dynamic_shared);
}

__device__ inline int lane() {
  return static_cast<int>(threadIdx.x % kLanes);
}

__device__ inline int warp_in_block() {
  return static_cast<int>(threadIdx.x / kLanes);
}

__device__ inline int warp_in_grid() {
  return static_cast<int>(blockIdx.x * (blockDim.x / kLanes)) + warp_in_block();
}

/// A grid-stride loop: divides the items among all threads of the grid.
template <typename Visit>
__device__ void for_each_item(int64_t count, const Visit& visit) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) visit(i);
}

template <typename Visit>
__device__ void for_each_in_block(int count, const Visit& visit) {
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) visit(i);
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores NaN.
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a < b ? b : a; }
};

/// Returns an integer key that sorts by score. Among equal scores, the lowest index gets the
/// highest key. Every index gets a distinct key, even with a NaN score.
__device__ inline uint64_t sort_key(float score, int index) {
  const uint32_t bits = __float_as_uint(score + 0.0F);  // -0 becomes 0.
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(index);
}

__device__ inline int index_of_key(uint64_t rank) {
  return static_cast<int>(~static_cast<uint32_t>(rank));
}

/// Every lane gets the result.
template <typename T, typename Join>
__device__ T warp_reduce(T value, Join join) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Every thread gets the result. This overwrites the first `kLanes` values of shared memory.
template <typename T, typename Join>
__device__ T block_reduce(T value, Join join) {
  T* of_warps = shared_memory<T>();
  value = warp_reduce(value, join);
  if (lane() == 0) of_warps[warp_in_block()] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kLanes; ++warp) value = join(value, of_warps[warp]);
  __syncthreads();
  return value;
}

}  // namespace shardfit::cuda
