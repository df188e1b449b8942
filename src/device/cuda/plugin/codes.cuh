// Converts quantized codes to floats, eight at a time. The caller must multiply the floats by the
// encoding's `kUnit`. Integer-to-float conversions run at a quarter of the rate of other
// instructions, so the codes are instead placed into the bits of a float.

#pragma once

#include "device/cuda/plugin/elements.cuh"

namespace shardfit::cuda {

/// With these upper bits, a float equals 2^23 plus the integer in its lower bits.
constexpr uint32_t kMagicExponent = 0x4b000000;

__device__ inline float magic_float(int integer) {
  return __uint_as_float(kMagicExponent + 256 + integer) - 256;
}

/// Writes each byte of the word, minus `offset`, to every `kStride`th element of `values`.
template <int kStride>
__device__ void spread_bytes(uint32_t word, int offset, float* values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i * kStride] =
        __uint_as_float(__byte_perm(word, kMagicExponent, 0x7650 + i)) - magic_float(offset);
  }
}

template <typename Word>
struct WholeWords {
  using Packed = Word;

  __device__ static Word load(const PackedWeight& /*weight*/, const std::byte* row, int chunk) {
    return __ldcs(reinterpret_cast<const Word*>(row) + chunk);
  }
};

struct Bytes : WholeWords<uint2> {
  static constexpr float kUnit = 1;

  __device__ static void decode(const PackedWeight& weight, uint2 codes, int zero, float* values) {
    const uint32_t signs = weight.matrix.encoding == Encoding::int8 ? 0x80808080 : 0;
    spread_bytes<1>(codes.x ^ signs, 128 + zero, values);
    spread_bytes<1>(codes.y ^ signs, 128 + zero, values + 4);
  }
};

struct Nibbles : WholeWords<uint32_t> {
  static constexpr float kUnit = 1;

  __device__ static void decode(const PackedWeight& /*weight*/, uint32_t codes, int zero,
                                float* values) {
    spread_bytes<2>(codes & 0x0f0f0f0f, 8 + zero, values);
    spread_bytes<2>(codes >> 4 & 0x0f0f0f0f, 8 + zero, values + 1);
  }
};

/// Codes of 2, 3, 5 or 6 bits. Eight codes take as many bytes as one code has bits.
struct FewBits {
  using Packed = uint64_t;
  static constexpr float kUnit = 1;

  __device__ static uint64_t load(const PackedWeight& weight, const std::byte* row, int chunk) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(row) + chunk * weight.bits;
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      if (i < weight.bits) codes |= uint64_t{bytes[i]} << 8 * i;
    }
    return codes;
  }

  __device__ static void decode(const PackedWeight& weight, uint64_t codes, int zero,
                                float* values) {
    const float offset = magic_float((1 << (weight.bits - 1)) + zero);
#pragma unroll
    for (int i = 0; i < 8; ++i, codes >>= weight.bits) {
      const uint32_t code = static_cast<uint32_t>(codes) & ((1 << weight.bits) - 1);
      values[i] = __uint_as_float(kMagicExponent | code) - offset;
    }
  }
};

// FP8 and FP4 are converted through f16, which can hold their subnormals too. `as_halves` expects a
// code in the top bits of each 16-bit half. These decoders ignore zero points. They do not handle
// NaN codes, because the loader rejects those.

struct E4m3 : WholeWords<uint2> {
  static constexpr float kUnit = 0x1p8F;

  __device__ static uint32_t as_halves(uint32_t codes) {
    return (codes & 0x80008000) | (codes & 0x7f007f00) >> 1;
  }

  __device__ static void decode(const PackedWeight& /*weight*/, uint2 codes, int /*zero*/,
                                float* values) {
    const uint32_t pairs[] = {codes.x << 8, codes.x, codes.y << 8, codes.y};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t halves = as_halves(pairs[i]);
      values[i / 2 * 4 + i % 2] = upcast(Encoding::f16, halves & 0xffff);
      values[i / 2 * 4 + i % 2 + 2] = upcast(Encoding::f16, halves >> 16);
    }
  }
};

struct E2m1 : WholeWords<uint32_t> {
  static constexpr float kUnit = 0x1p14F;

  __device__ static uint32_t as_halves(uint32_t codes) {
    return (codes & 0x80008000) | (codes & 0x70007000) >> 3;
  }

  __device__ static void decode(const PackedWeight& /*weight*/, uint32_t codes, int /*zero*/,
                                float* values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t halves = as_halves(codes << (12 - 4 * i));
      values[i] = upcast(Encoding::f16, halves & 0xffff);
      values[i + 4] = upcast(Encoding::f16, halves >> 16);
    }
  }
};

}  // namespace shardfit::cuda
