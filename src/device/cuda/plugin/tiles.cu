// The kernels around a cuBLAS call: downcasting inputs, dequantizing weights, and the epilogue.

#include "device/cuda/plugin/epilogue.cuh"
#include "quant/half.h"

namespace shardfit::cuda {
namespace {

__global__ void narrow_rows(const __grid_constant__ call::Narrow narrow) {
  const float* in = narrow.in + int64_t{blockIdx.x} * narrow.columns;
  uint16_t* out = narrow.out + int64_t{blockIdx.x} * narrow.columns;
  if (narrow.encoding == Encoding::bf16) {
    return for_each_in_block(narrow.columns, [&](int i) { out[i] = to_bf16(in[i]); });
  }
  float largest = 0x1p-100F;
  for_each_in_block(narrow.columns, [&](int i) { largest = fmaxf(largest, fabsf(in[i])); });
  // Scaling by a power of two is exact. It brings the largest value to between 2^14 and 2^15.
  const uint32_t exponent = __float_as_uint(block_reduce(largest, Largest())) & 0x7f800000;
  const float scale = __uint_as_float(exponent) * 0x1p-14F;
  const float inverse = 1 / scale;
  if (threadIdx.x == 0) narrow.row_scales[blockIdx.x] = scale;
  for_each_in_block(narrow.columns,
                    [&](int i) { out[i] = __half_as_ushort(__float2half_rn(in[i] * inverse)); });
}

template <int kCount>
__device__ void store_tile(const call::DecodeTile& tile, int64_t at,
                           const float (&values)[kCount]) {
  const auto pair = [&](int i) {
    return to_bf16(values[i]) | uint32_t{to_bf16(values[i + 1])} << 16;
  };
  if constexpr (kCount == 1) {
    if (tile.encoding == Encoding::f32) {
      reinterpret_cast<float*>(tile.out)[at] = values[0];
    } else {
      reinterpret_cast<uint16_t*>(tile.out)[at] = to_bf16(values[0]);
    }
  } else if (tile.encoding == Encoding::f32) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      reinterpret_cast<float4*>(tile.out)[(at + i) / 4] = {values[i], values[i + 1], values[i + 2],
                                                           values[i + 3]};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      reinterpret_cast<uint4*>(tile.out)[(at + i) / 8] = {pair(i), pair(i + 2), pair(i + 4),
                                                          pair(i + 6)};
    }
  }
}

template <typename Row>
__global__ void decode_rows(const __grid_constant__ call::DecodeTile tile) {
  const Row row(tile.weight, tile.first_row + blockIdx.x);
  const auto columns = static_cast<int>(tile.weight.matrix.columns);
  for_each_in_block(columns / Row::kWidth, [&](int chunk) {
    float values[Row::kWidth];
    const float scale = row.decode(row.load(chunk * Row::kWidth), values) / row.divisor();
#pragma unroll
    for (float& value : values) value *= scale;
    store_tile(tile, int64_t{blockIdx.x} * columns + chunk * Row::kWidth, values);
  });
}

__global__ void unscramble_rows(const __grid_constant__ call::DecodeTile tile) {
  const AnyRow row(tile.weight, tile.first_row + static_cast<int>(blockIdx.x));
  const auto columns = static_cast<int>(tile.weight.matrix.columns);
  float* out = reinterpret_cast<float*>(tile.out) + int64_t{blockIdx.x} * columns;
  for_each_in_block(columns, [&](int i) { out[tile.weight.order[i]] = row.load(i); });
}

// A block handles a range of columns in one row, so no division is needed for each element.
constexpr int kFinishThreads = 256;
constexpr int kFinishRun = 4 * kFinishThreads;

__global__ void finish_rows(const __grid_constant__ call::Finish rows) {
  const unsigned runs = ceil_div(rows.columns, kFinishRun);
  const auto row = static_cast<int>(blockIdx.x / runs);
  const auto first = static_cast<int>(blockIdx.x % runs) * kFinishRun;
  const float scale = rows.row_scales == nullptr ? 1 : rows.row_scales[row];
  const float* in = rows.in + row * rows.target.stride + first;
  for_each_in_block(min(kFinishRun, rows.columns - first),
                    [&](int i) { finish(rows.target, row, first + i, scale * in[i]); });
}

}  // namespace

cudaError_t launch(const call::Narrow& narrow, cudaStream_t stream) {
  return start(narrow_rows, grid_for_rows(narrow.rows, narrow.columns), stream, narrow);
}

cudaError_t launch(const call::DecodeTile& tile, cudaStream_t stream) {
  if (tile.unscrambles) {
    return start(unscramble_rows, grid_for_rows(tile.rows, tile.weight.matrix.columns), stream,
                 tile);
  }
  return with_reader(tile.weight, [&](auto reader) {
    using Row = typename decltype(reader)::Type;
    const Grid grid = grid_for_rows(tile.rows, tile.weight.matrix.columns / Row::kWidth);
    return start(decode_rows<Row>, grid, stream, tile);
  });
}

cudaError_t launch(const call::Finish& finish, cudaStream_t stream) {
  const Grid grid{int64_t{finish.rows} * ceil_div(finish.columns, kFinishRun), kFinishThreads};
  return start(finish_rows, grid, stream, finish);
}

}  // namespace shardfit::cuda
