// The `Lanes` interface and its helpers. They let each row-wise op be written once for all devices.
#pragma once

#include <cmath>

#include "device/rowwise_ops.h"

#ifdef __CUDACC__
#define SHARDFIT_FORMULA __device__
#else
#define SHARDFIT_FORMULA
#endif

/// Each device supplies a `Lanes` type that iterates over a row in its own way: with a plain loop,
/// SIMD vectors or a CUDA thread block.
///
///     at<T>(region)      returns the region's address
///     each(n, f)         calls f(i) for each i below n; a given i always runs on the same lane
///     sum(n, f)          returns the sum of those calls to every lane
///     largest(n, f)      returns their maximum to every lane
///     exp(x), from_f16(bits), from_bf16(bits)
namespace shardfit::rowwise {

template <class Lanes>
SHARDFIT_FORMULA float* floats_at(const Region& region, int64_t first = 0) {
  return Lanes::template at<float>(region) + first;
}

template <class Lanes>
SHARDFIT_FORMULA float tanh_of(float x) {
  return 1 - 2 / (Lanes::exp(2 * x) + 1);
}

/// The CDF of the standard normal distribution, to within 2e-7 (Abramowitz and Stegun, 7.1.26).
/// The compiler can vectorize this formula, but not a call of `erf`.
template <class Lanes>
SHARDFIT_FORMULA float normal_cdf(float x) {
  const float t = 1 / (1 + 0.23164189F * fabsf(x));
  const float series =
      0.254829592F +
      t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
  const float tail = 0.5F * t * series * Lanes::exp(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

template <class Lanes>
SHARDFIT_FORMULA float sigmoid(float x) {
  return 1 / (1 + Lanes::exp(-x));
}

/// Returns one element of an unquantized vector as a float.
template <class Lanes>
SHARDFIT_FORMULA float element_at(const Weight& weight, int64_t index) {
  const Encoding encoding = weight.matrix.encoding;
  if (encoding == Encoding::f32) return *floats_at<Lanes>(weight.region, index);
  const uint16_t bits = Lanes::template at<uint16_t>(weight.region)[index];
  return encoding == Encoding::f16 ? Lanes::from_f16(bits) : Lanes::from_bf16(bits);
}

}  // namespace shardfit::rowwise
