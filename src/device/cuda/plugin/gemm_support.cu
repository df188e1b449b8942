// The kernels around a cuBLAS call: downcasting inputs, dequantizing weights, and the epilogue.

#include "device/cuda/plugin/epilogue.cuh"
#include "quant/half.h"

namespace shardfit::cuda {
namespace {

__global__ void downcast_rows(const __grid_constant__ call::Downcast downcast) {
  const float* in = downcast.in + int64_t{blockIdx.x} * downcast.columns;
  uint16_t* out = downcast.out + int64_t{blockIdx.x} * downcast.columns;
  if (downcast.encoding == Encoding::bf16) {
    return for_each_in_block(downcast.columns, [&](int i) { out[i] = to_bf16(in[i]); });
  }
  float largest = 0x1p-100F;
  for_each_in_block(downcast.columns, [&](int i) { largest = fmaxf(largest, fabsf(in[i])); });
  // Scaling by a power of two is exact. It brings the largest value to between 2^14 and 2^15.
  const uint32_t exponent = __float_as_uint(block_reduce(largest, Max())) & 0x7f800000;
  const float scale = __uint_as_float(exponent) * 0x1p-14F;
  const float inverse = 1 / scale;
  if (threadIdx.x == 0) downcast.row_scales[blockIdx.x] = scale;
  for_each_in_block(downcast.columns,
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
    const float scale = row.decode(row.load(chunk * Row::kWidth), values) / row.global_scale();
#pragma unroll
    for (float& value : values) value *= scale;
    store_tile(tile, int64_t{blockIdx.x} * columns + chunk * Row::kWidth, values);
  });
}

__global__ void decode_unpermuted_rows(const __grid_constant__ call::DecodeTile tile) {
  const GenericRow row(tile.weight, tile.first_row + static_cast<int>(blockIdx.x));
  const auto columns = static_cast<int>(tile.weight.matrix.columns);
  float* out = reinterpret_cast<float*>(tile.out) + int64_t{blockIdx.x} * columns;
  for_each_in_block(columns, [&](int i) { out[tile.weight.permutation[i]] = row.load(i); });
}

// A block handles a range of columns in one row, so no division is needed for each element.
constexpr int kEpilogueThreads = 256;
constexpr int kEpilogueColumns = 4 * kEpilogueThreads;

__global__ void apply_epilogue(const __grid_constant__ call::ApplyEpilogue rows) {
  const unsigned runs = ceil_div(rows.columns, kEpilogueColumns);
  const auto row = static_cast<int>(blockIdx.x / runs);
  const auto first = static_cast<int>(blockIdx.x % runs) * kEpilogueColumns;
  const float scale = rows.row_scales == nullptr ? 1 : rows.row_scales[row];
  const float* in = rows.in + row * rows.target.stride + first;
  for_each_in_block(min(kEpilogueColumns, rows.columns - first), [&](int i) {
    store_with_epilogue(rows.target, row, first + i, scale * in[i]);
  });
}

}  // namespace

cudaError_t launch(const call::Downcast& downcast, cudaStream_t stream) {
  return start(downcast_rows, grid_for_rows(downcast.rows, downcast.columns), stream, downcast);
}

cudaError_t launch(const call::DecodeTile& tile, cudaStream_t stream) {
  if (tile.unpermute) {
    return start(decode_unpermuted_rows, grid_for_rows(tile.rows, tile.weight.matrix.columns),
                 stream, tile);
  }
  return with_reader(tile.weight, [&](auto reader) {
    using Row = typename decltype(reader)::type;
    const Grid grid = grid_for_rows(tile.rows, tile.weight.matrix.columns / Row::kWidth);
    return start(decode_rows<Row>, grid, stream, tile);
  });
}

cudaError_t launch(const call::ApplyEpilogue& epilogue, cudaStream_t stream) {
  const Grid grid{int64_t{epilogue.rows} * ceil_div(epilogue.columns, kEpilogueColumns),
                  kEpilogueThreads};
  return start(apply_epilogue, grid, stream, epilogue);
}

}  // namespace shardfit::cuda
