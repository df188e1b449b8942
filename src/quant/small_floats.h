// Decodes the 8-bit and 4-bit float formats (E4M3, E2M1 and E8M0), and the scales of quantized
// weights.

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "quant/half.h"
#include "quant/matrix.h"

namespace shardfit {

constexpr bool is_e4m3_nan(uint8_t code) {
  return (code & 0x7f) == 0x7f;
}

/// Shifting the code's bits gives an f16 with 1/256 of its value. This holds for subnormals too.
constexpr float from_e4m3(uint8_t code) {
  if (is_e4m3_nan(code)) return std::numeric_limits<float>::quiet_NaN();
  return 256 * from_f16(((code & 0x80) << 8) | ((code & 0x7f) << 7));
}

constexpr float from_e2m1(uint8_t code) {
  return 0x1p14F * from_f16(((code & 8) << 12) | ((code & 7) << 9));
}

constexpr float from_e8m0(uint8_t code) {
  if (code == 0xff) return std::numeric_limits<float>::quiet_NaN();
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{code} << 23);
}

inline float scale_at(ScaleType type, const std::byte* scales, int64_t index) {
  if (type == ScaleType::f32) return reinterpret_cast<const float*>(scales)[index];
  if (bytes_of(type) == 2) {
    const uint16_t bits = reinterpret_cast<const uint16_t*>(scales)[index];
    return type == ScaleType::bf16 ? from_bf16(bits) : from_f16(bits);
  }
  const auto code = static_cast<uint8_t>(scales[index]);
  return type == ScaleType::e4m3 ? from_e4m3(code) : from_e8m0(code);
}

}  // namespace shardfit
