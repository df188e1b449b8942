// SIMD rounding to small float formats. quantize.cpp includes this file once for each instruction
// set.
//
// Each lane works on its own row, and no fused multiply-add is used. Every instruction set
// therefore does the same arithmetic in the same order, and gives the same bytes.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Vector = hn::Vec<Floats>;
using IntVector = hn::Vec<Ints>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) {
  return hn::Set(Floats(), value);
}
HWY_INLINE IntVector splat_int(int32_t value) {
  return hn::Set(Ints(), value);
}
HWY_INLINE IntVector bits_of_floats(Vector values) {
  return hn::BitCast(Ints(), values);
}
HWY_INLINE Vector floats_of_bits(IntVector bits) {
  return hn::BitCast(Floats(), bits);
}

template <class V>
HWY_INLINE auto lanes_of(V vector) {
  std::array<hn::TFromV<V>, kLanes> lanes{};
  hn::StoreU(vector, hn::DFromV<V>(), lanes.data());
  return lanes;
}

HWY_INLINE Vector power_of_two_below(Vector magnitude) {
  return floats_of_bits(bits_of_floats(magnitude) & splat_int(0x7f800000));
}

/// A float format with few bits, including subnormals.
template <int kMantissaBits, int kLowestExponent, int kLargest>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr float kSmallestNormal = 1.0F / (1 << -kLowestExponent);

  /// Rounds to nearest, ties to even, and saturates at `kLargest`. Adding a large enough power of
  /// two rounds away the mantissa bits that the format lacks.
  static HWY_INLINE Vector round(Vector magnitude) {
    magnitude = hn::Min(magnitude, splat(kLargest));
    const Vector large =
        power_of_two_below(hn::Max(magnitude, splat(kSmallestNormal))) * splat(1 << kDropped);
    return (magnitude + large) - large;
  }

  /// Returns the bit pattern of a magnitude that is already rounded.
  static HWY_INLINE IntVector bits(Vector magnitude) {
    // Subnormals are spaced like the smallest normal numbers, but their exponent field is one less.
    const Vector lift =
        hn::IfThenElseZero(magnitude < splat(kSmallestNormal), splat(kSmallestNormal));
    const IntVector lowered =
        hn::IfThenElseZero(bits_of_floats(lift) > splat_int(0), splat_int(1 << kMantissaBits));
    return hn::ShiftRight<kDropped>(bits_of_floats(magnitude + lift)) - lowered -
           splat_int((126 + kLowestExponent) << kMantissaBits);
  }
};
using Half = SmallFloat<10, -14, 65504>;
using E4m3 = SmallFloat<3, -6, 448>;
using E2m1 = SmallFloat<1, 0, 6>;

/// Rounds a magnitude to the scale type. For E8M0 it must already be a power of two.
HWY_INLINE Vector round_to(ScaleType type, Vector magnitude) {
  if (type == ScaleType::f16) return Half::round(magnitude);
  if (type == ScaleType::e4m3) return E4m3::round(magnitude);
  if (type != ScaleType::bf16) return magnitude;
  const IntVector bits = bits_of_floats(magnitude);
  const IntVector odd = hn::ShiftRight<16>(bits) & splat_int(1);
  return floats_of_bits((bits + splat_int(0x7fff) + odd) & splat_int(-0x10000));
}

HWY_INLINE IntVector scale_bits(ScaleType type, Vector scale) {
  switch (type) {
    case ScaleType::f32:
      return bits_of_floats(scale);
    case ScaleType::f16:
      return Half::bits(scale);
    case ScaleType::bf16:
      return hn::ShiftRight<16>(bits_of_floats(scale));
    case ScaleType::e4m3:
      return E4m3::bits(scale);
    default:
      return hn::ShiftRight<23>(bits_of_floats(scale));
  }
}
