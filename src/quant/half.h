// Conversions between float and the 16-bit float formats, usable in both CPU and GPU code.

#pragma once

#include <bit>
#include <cstdint>

namespace shardfit {

constexpr float from_bf16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

/// Rounds to nearest, ties to even.
constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float from_f16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t shifted = uint32_t{bits & 0x7fffU} << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | shifted);
  // The multiplication converts the exponent bias, and normalizes subnormals.
  return std::bit_cast<float>(sign | shifted) * 0x1p112F;
}

}  // namespace shardfit
