// The f16 conversions of CUDA that the kernels use, implemented for the CPU.

#pragma once

// NOLINTBEGIN

#include <cmath>
#include <cstdint>

#include "quant/half.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) {
  return {bits};
}
inline uint16_t __half_as_ushort(__half value) {
  return value.bits;
}
inline float __half2float(__half value) {
  return shardfit::from_f16(value.bits);
}

inline __half __float2half_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const float size = std::min(std::abs(value), 65536.0F);
  const int exponent = std::max(std::ilogb(size), -14);
  const long code = ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
  return {static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) | code)};
}

// NOLINTEND
