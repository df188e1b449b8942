// Rounding to narrow floats. Included by quantize.cpp once for each instruction set.
//
// Each lane works on a row of its own, and no product is fused with a sum. So every instruction set
// does the same arithmetic in the same order, and gives the same bytes.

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

/// A float of few bits, with subnormals.
template <int kMantissaBits, int kLowestExponent, int kLargest>
struct NarrowFloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr float kSmallestNormal = 1.0F / (1 << -kLowestExponent);

  /// To nearest, ties to even, and no further than the largest. A sum with a large enough power of
  /// two has no room for the bits that must go.
  static HWY_INLINE Vector round(Vector magnitude) {
    magnitude = hn::Min(magnitude, splat(kLargest));
    const Vector large =
        power_of_two_below(hn::Max(magnitude, splat(kSmallestNormal))) * splat(1 << kDropped);
    return (magnitude + large) - large;
  }

  /// Of a rounded magnitude.
  static HWY_INLINE IntVector bits(Vector magnitude) {
    // Subnormals are spaced as the lowest normals are, and come one exponent before them.
    const Vector lift =
        hn::IfThenElseZero(magnitude < splat(kSmallestNormal), splat(kSmallestNormal));
    const IntVector lowered =
        hn::IfThenElseZero(bits_of_floats(lift) > splat_int(0), splat_int(1 << kMantissaBits));
    return hn::ShiftRight<kDropped>(bits_of_floats(magnitude + lift)) - lowered -
           splat_int((126 + kLowestExponent) << kMantissaBits);
  }
};
using Half = NarrowFloat<10, -14, 65504>;
using E4m3 = NarrowFloat<3, -6, 448>;
using E2m1 = NarrowFloat<1, 0, 6>;

/// The nearest magnitude of that type. E8M0 takes only powers of two.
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
