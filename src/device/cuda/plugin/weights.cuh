#pragma once

#include <cuda_fp16.h>

#include "device/cuda/plugin/threads.cuh"

/// Readers of packed weights. A reader stands on one row. `load` fetches `kWidth` weights with as
/// wide a load as it can, and `decode` turns them into floats later, so that many loads are in
/// flight at once.
namespace shardfit::cuda {

__device__ inline float widen(Encoding encoding, uint32_t low_half) {
  if (encoding == Encoding::bf16) return __uint_as_float(low_half << 16);
  return __half2float(__ushort_as_half(static_cast<uint16_t>(low_half)));
}

/// Element `index` of a weight's data.
__device__ inline float element(const PackedWeight& weight, int64_t index) {
  if (weight.matrix.encoding == Encoding::f32) {
    return reinterpret_cast<const float*>(weight.data)[index];
  }
  return widen(weight.matrix.encoding, reinterpret_cast<const uint16_t*>(weight.data)[index]);
}

template <int kCount>
__device__ void load_floats(const float* from, float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    values[0] = *from;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      values[i] = four.x;
      values[i + 1] = four.y;
      values[i + 2] = four.z;
      values[i + 3] = four.w;
    }
  }
}

__device__ inline void widen_eight(Encoding encoding, const uint4& packed, float* values) {
  const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = widen(encoding, words[i] & 0xffff);
    values[2 * i + 1] = widen(encoding, words[i] >> 16);
  }
}

/// Consecutive elements of a vector that every warp reads, and so should stay in the cache.
template <int kCount>
__device__ void load_elements(const PackedWeight& vector, int first, float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    values[0] = element(vector, first);
  } else if (vector.matrix.encoding == Encoding::f32) {
    load_floats(reinterpret_cast<const float*>(vector.data) + first, values);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const uint4 packed = reinterpret_cast<const uint4*>(vector.data)[(first + i) / 8];
      widen_eight(vector.matrix.encoding, packed, values + i);
    }
  }
}

/// Any encoding and any length of row, a weight at a time.
struct AnyRow {
  static constexpr int kWidth = 1;
  using Chunk = float;

  __device__ AnyRow(const PackedWeight& weight, int64_t row)
      : weight_(&weight), start_(row * weight.matrix.columns) {}
  __device__ Chunk load(int column) const { return element(*weight_, start_ + column); }
  __device__ void decode(Chunk chunk, float (&values)[kWidth]) const { values[0] = chunk; }

 private:
  const PackedWeight* weight_;
  int64_t start_;
};

/// Weights are read once, so `__ldcs` marks them as the first to leave the caches.
template <Encoding kEncoding>
struct FloatRow {
  static constexpr int kWidth = 8;
  static constexpr int kLoads = kEncoding == Encoding::f32 ? 2 : 1;
  struct Chunk {
    uint4 parts[kLoads];
  };

  __device__ FloatRow(const PackedWeight& weight, int64_t row)
      : row_(reinterpret_cast<const uint4*>(weight.data) +
             row * (weight.matrix.columns / kWidth) * kLoads) {}

  __device__ Chunk load(int column) const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) chunk.parts[i] = __ldcs(row_ + column / kWidth * kLoads + i);
    return chunk;
  }

  __device__ void decode(const Chunk& chunk, float (&values)[kWidth]) const {
    if constexpr (kEncoding == Encoding::f32) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        values[4 * i] = __uint_as_float(chunk.parts[i].x);
        values[4 * i + 1] = __uint_as_float(chunk.parts[i].y);
        values[4 * i + 2] = __uint_as_float(chunk.parts[i].z);
        values[4 * i + 3] = __uint_as_float(chunk.parts[i].w);
      }
    } else {
      widen_eight(kEncoding, chunk.parts[0], values);
    }
  }

 private:
  const uint4* row_;
};

template <typename Row>
struct ReaderTag {
  using Type = Row;
};

/// Calls `use` with the tag of the fastest reader for a matrix.
template <typename Use>
cudaError_t with_reader(const Matrix& matrix, const Use& use) {
  if (matrix.columns % 8 != 0) return use(ReaderTag<AnyRow>());
  if (matrix.encoding == Encoding::f32) return use(ReaderTag<FloatRow<Encoding::f32>>());
  if (matrix.encoding == Encoding::f16) return use(ReaderTag<FloatRow<Encoding::f16>>());
  return use(ReaderTag<FloatRow<Encoding::bf16>>());
}

}  // namespace shardfit::cuda
