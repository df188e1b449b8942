// Loads of floats and of unquantized weights, for kernels.

#pragma once

#include <cuda_fp16.h>

#include "device/cuda/plugin/threads.cuh"

namespace shardfit::cuda {

__device__ inline float upcast(Encoding encoding, uint32_t low_half) {
  if (encoding == Encoding::bf16) return __uint_as_float(low_half << 16);
  return __half2float(__ushort_as_half(static_cast<uint16_t>(low_half)));
}

/// Expert weights are stacked in slots. Given a pointer into slot 0, returns the same place in
/// `slot`.
template <typename T>
__device__ const T* in_slot(const PackedWeight& weight, const T* plane, int slot) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(plane) +
                                    slot * weight.slot_bytes);
}

__device__ inline float element(Encoding encoding, const std::byte* data, int index) {
  if (encoding == Encoding::f32) return reinterpret_cast<const float*>(data)[index];
  return upcast(encoding, reinterpret_cast<const uint16_t*>(data)[index]);
}

__device__ inline float element(const PackedWeight& vector, int index, int slot = 0) {
  return element(vector.matrix.encoding, in_slot(vector, vector.data, slot), index);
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

__device__ inline void upcast_eight(Encoding encoding, const uint4& packed, float* values) {
  const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = upcast(encoding, words[i] & 0xffff);
    values[2 * i + 1] = upcast(encoding, words[i] >> 16);
  }
}

/// Loads consecutive elements of a vector. Every warp reads the vector, so these loads let it stay
/// cached.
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
      upcast_eight(vector.matrix.encoding, packed, values + i);
    }
  }
}

}  // namespace shardfit::cuda
