#pragma once

#include <cmath>

#include "device/rules.h"

#ifdef __CUDACC__
#define SHARDFIT_FORMULA __device__
#else
#define SHARDFIT_FORMULA
#endif

/// The arithmetic of the rules, written once. A device supplies `Lanes`, which goes through a row
/// in its own way: in a plain loop, with vectors, or with a block of threads.
///
///     at<T>(region)      its address
///     each(n, f)         calls f(i) for each i below n. An i always falls to the same lane
///     sum(n, f)          adds up what those calls give, for every lane
///     largest(n, f)      likewise
///     exp(x), from_f16(bits), from_bf16(bits)
namespace shardfit::rule {

template <class Lanes>
SHARDFIT_FORMULA float* floats_at(const Region& region, int64_t first = 0) {
  return Lanes::template at<float>(region) + first;
}

template <class Lanes>
SHARDFIT_FORMULA float hyperbolic_tangent(float x) {
  return 1 - 2 / (Lanes::exp(2 * x) + 1);
}

template <class Lanes>
SHARDFIT_FORMULA float sigmoid(float x) {
  return 1 / (1 + Lanes::exp(-x));
}

/// Of a vector that is not quantized.
template <class Lanes>
SHARDFIT_FORMULA float element_at(const Weight& weight, int64_t index) {
  const Encoding encoding = weight.matrix.encoding;
  if (encoding == Encoding::f32) return *floats_at<Lanes>(weight.region, index);
  const uint16_t bits = Lanes::template at<uint16_t>(weight.region)[index];
  return encoding == Encoding::f16 ? Lanes::from_f16(bits) : Lanes::from_bf16(bits);
}

}  // namespace shardfit::rule
