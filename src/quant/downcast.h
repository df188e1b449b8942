// Converts floats to the unquantized storage types: f32, f16 and bf16.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "quant/half.h"
#include "quant/matrix.h"

namespace shardfit {

/// Rounds to nearest, ties to even. Values out of range saturate at the largest finite f16.
inline uint16_t to_f16(float value) {
  const float magnitude = std::min(std::abs(value), 65504.0F);
  // Adding a large enough power of two rounds away the mantissa bits that f16 lacks.
  const float large =
      0x1p13F *
      std::bit_cast<float>(std::bit_cast<uint32_t>(std::max(magnitude, 0x1p-14F)) & 0x7f800000);
  const float rounded = (magnitude + large) - large;
  return (std::bit_cast<uint32_t>(value) >> 16 & 0x8000) |
         std::bit_cast<uint32_t>(rounded * 0x1p-112F) >> 13;
}

inline void downcast(Encoding encoding, float value, std::byte* array, size_t index) {
  if (encoding == Encoding::f32) {
    std::memcpy(array + index * sizeof(value), &value, sizeof(value));
    return;
  }
  const uint16_t bits = encoding == Encoding::f16 ? to_f16(value) : to_bf16(value);
  std::memcpy(array + index * sizeof(bits), &bits, sizeof(bits));
}

inline std::vector<std::byte> downcast_all(Encoding encoding, std::span<const float> values) {
  std::vector<std::byte> array(values.size() * bits_of(encoding) / 8);
  for (size_t i = 0; i < values.size(); ++i) downcast(encoding, values[i], array.data(), i);
  return array;
}

}  // namespace shardfit
