// SIMD helpers for the other kernels. Like every -inl.h file here, this file is included once for
// each instruction set.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using OneFloat = hn::CappedTag<float, 1>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int64_t kCacheLine = 64;

/// A vector of at most 8 floats. A pair of them spans at most 16 columns, which is the smallest
/// quantization group in common use.
using Narrow = hn::CappedTag<float, 8>;
constexpr int64_t kPair = 2 * hn::MaxLanes(Narrow());

// Loops over a register tile must be unrolled, or the tile ends up in memory.
#define SHARDFIT_UNROLLED _Pragma("GCC unroll 16")

// The same holds for a lambda that works on such a tile and is not inlined.
#define SHARDFIT_INLINE __attribute__((always_inline))

using Bf16 = hwy::bfloat16_t;
using F16 = hwy::float16_t;

/// The values are the locality argument of `__builtin_prefetch`. A core can wait for many more
/// lines on their way to the L2 cache than to the L1 cache, so data from memory goes there.
enum class Cache { l2 = 2, l1 = 3 };

/// Prefetches one cache line. The address is computed as an integer, because it may lie past the
/// end of any object.
template <Cache Into = Cache::l1>
HWY_INLINE void prefetch(const void* address, int64_t bytes_ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead), 0,
      static_cast<int>(Into));
  asm volatile("");  // Stops GCC from deleting a loop or function that only prefetches.
}

template <Cache Into = Cache::l1>
HWY_INLINE void prefetch(const void* address, Range bytes) {
  for (int64_t at = bytes.begin; at < bytes.end; at += kCacheLine) prefetch<Into>(address, at);
}

/// Prefetches a fixed number of bytes without a loop. An inner loop makes GCC spill the running
/// sums of the loop around it.
template <int64_t Bytes, Cache Into = Cache::l1>
HWY_INLINE void prefetch_bytes(const void* address, int64_t bytes_ahead) {
  SHARDFIT_UNROLLED
  for (int64_t at = 0; at < Bytes; at += kCacheLine) prefetch<Into>(address, bytes_ahead + at);
}

template <class D, typename Stored>
HWY_INLINE hn::Vec<D> upcast(D d, const Stored* stored) {
  if constexpr (std::is_same_v<Stored, float>) {
    return hn::LoadU(d, stored);
  } else if constexpr (std::is_same_v<Stored, int8_t>) {
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, D>(), stored);
    return hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<D>(), bytes));
  } else if constexpr (std::is_same_v<Stored, F16> && HWY_TARGET == HWY_SSE4) {
    // Highway's emulation would turn infinities and NaNs into finite numbers.
    HWY_ALIGN float values[kLanes] = {};
    const auto* bits = reinterpret_cast<const uint16_t*>(stored);
    std::transform(bits, bits + hn::Lanes(d), values, from_f16);
    return hn::Load(d, values);
  } else {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), stored));
  }
}

/// Calls `body(stored)` with a typed pointer to an unquantized weight (f32, f16 or bf16).
template <class Body>
HWY_INLINE void with_stored(const Weight& weight, const Body& body) {
  const Encoding encoding = weight.matrix.encoding;
  if (encoding == Encoding::f32) return body(host_address<const float>(weight.region));
  if (encoding == Encoding::f16) return body(host_address<const F16>(weight.region));
  body(host_address<const Bf16>(weight.region));
}

/// Calls `body(d, i)` over [0, count): whole vectors, then single floats.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Floats(), i);
  for (; i < count; ++i) body(OneFloat(), i);
}

/// Calls `body(std::integral_constant<int, count>())`, for a count from 1 to `Max`.
template <int Max, class Body>
HWY_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>());
}

template <class D>
HWY_INLINE float sum_of(D d, hn::Vec<D> vector) {
  return hn::GetLane(hn::SumOfLanes(d, vector));
}

struct MinMax {
  float min = 0;
  float max = 0;
  bool all_finite = true;
};

/// Returns the minimum and maximum of the values and zero.
HWY_INLINE MinMax min_max_of(const float* values, int64_t count) {
  const Floats d;
  Vector least = hn::Zero(d);
  Vector most = hn::Zero(d);
  Vector zero_if_finite = hn::Zero(d);
  const auto include = [&](Vector some) HWY_ATTR {
    least = hn::Min(least, some);
    most = hn::Max(most, some);
    zero_if_finite = hn::Or(zero_if_finite, hn::Sub(some, some));
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) include(hn::LoadU(d, values + i));
  for (; i < count; ++i) include(hn::Set(d, values[i]));
  return {hn::GetLane(hn::MinOfLanes(d, least)), hn::GetLane(hn::MaxOfLanes(d, most)),
          hn::AllTrue(d, hn::Eq(zero_if_finite, hn::Zero(d)))};
}

// After this constant is added to x, the lowest bits of the sum hold round(x) + 127. That is the
// exponent field of 2^round(x).
constexpr float kExponentRounder = 0x1.8p23F + 127;
// ln 2, split into a high and a low part.
constexpr float kLog2[] = {0.693359375F, -2.12194440e-4F};
constexpr float kExponentialSeries[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
constexpr float kHighestTerm = 1.0F / 5040;

/// Returns e^x within two ulps. Unlike Highway's version, it propagates NaN, which must reach the
/// logits to be detected. It also never returns subnormals, which are slow.
template <class D>
HWY_INLINE hn::Vec<D> exponential(D d, hn::Vec<D> x) {
  const auto rounder = hn::Set(d, kExponentRounder);
  const auto rounded = hn::MulAdd(x, hn::Set(d, 1.44269504F), rounder);
  const auto power = hn::Sub(rounded, rounder);
  auto rest = hn::NegMulAdd(power, hn::Set(d, kLog2[0]), x);
  rest = hn::NegMulAdd(power, hn::Set(d, kLog2[1]), rest);

  auto series = hn::Set(d, kHighestTerm);
  SHARDFIT_UNROLLED
  for (const float term : kExponentialSeries) {
    series = hn::MulAdd(series, rest, hn::Set(d, term));
  }
  const auto scale = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded));
  const auto result =
      hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, -80.0F)), hn::Mul(series, hn::BitCast(d, scale)));
  return hn::IfThenElse(hn::Gt(x, hn::Set(d, 88.0F)),
                        hn::Set(d, std::numeric_limits<float>::infinity()), result);
}

/// x * sigmoid(z)
template <class D>
HWY_INLINE hn::Vec<D> times_sigmoid(D d, hn::Vec<D> x, hn::Vec<D> z) {
  return hn::Div(x, hn::Add(hn::Set(d, 1.0F), exponential(d, hn::Neg(z))));
}

/// The tanh approximation of GELU, computed through (1 + tanh(y)) / 2 = sigmoid(2y).
template <class D>
HWY_INLINE hn::Vec<D> gelu(D d, hn::Vec<D> x) {
  const auto slope =
      hn::MulAdd(hn::Mul(x, x), hn::Set(d, kGeluGlu.cubic), hn::Set(d, kGeluGlu.slope));
  return times_sigmoid(d, x, hn::Mul(x, slope));
}

/// cap * tanh(x / cap)
template <class D>
HWY_INLINE hn::Vec<D> soft_capped(D d, hn::Vec<D> x, float cap) {
  const auto y = hn::Mul(x, hn::Set(d, 1 / cap));
  const auto one = hn::Set(d, 1.0F);
  const auto below_one = hn::Div(hn::Set(d, 2.0F), hn::Add(exponential(d, hn::Add(y, y)), one));
  // Near zero, 1 - below_one loses precision, so a Taylor series is used there.
  const auto square = hn::Mul(y, y);
  auto series = hn::Set(d, 62.0F / 2835);
  SHARDFIT_UNROLLED
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = hn::MulAdd(series, square, hn::Set(d, term));
  }
  return hn::IfThenElse(hn::Lt(square, hn::Set(d, 0.1F)), hn::Mul(x, series),
                        hn::Mul(hn::Sub(one, below_one), hn::Set(d, cap)));
}

/// The accumulators of a small matmul, which stay in registers.
template <int Rows, int Vectors, class D = Floats>
struct RegisterTile {
  static constexpr int64_t kStep = hn::MaxLanes(D());

  // GCC would compile an implicit constructor without the target's SIMD instructions.
  HWY_INLINE RegisterTile() {}

  HWY_INLINE void clear() {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Rows * Vectors; ++i) sums[i] = hn::Zero(D());
  }
  HWY_INLINE void load(const float* from, int64_t stride) {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i] = hn::LoadU(D(), from + i / Vectors * stride + i % Vectors * kStep);
    }
  }
  HWY_INLINE void store(float* to, int64_t stride) const {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Rows * Vectors; ++i) {
      hn::StoreU(sums[i], D(), to + i / Vectors * stride + i % Vectors * kStep);
    }
  }

  /// Adds the outer product of a column of `left` and one row of `right`.
  template <typename Stored>
  HWY_INLINE void add_outer(const float* left, int64_t left_stride, const Stored* right) {
    hn::Vec<D> row[Vectors];
    SHARDFIT_UNROLLED
    for (int v = 0; v < Vectors; ++v) row[v] = upcast(D(), right + v * kStep);
    add_row(left, left_stride, row);
  }
  HWY_INLINE void add_row(const float* left, int64_t left_stride,
                          const hn::Vec<D> (&row)[Vectors]) {
    SHARDFIT_UNROLLED
    for (int r = 0; r < Rows; ++r) {
      const auto factor = hn::Set(D(), left[r * left_stride]);
      SHARDFIT_UNROLLED
      for (int v = 0; v < Vectors; ++v) {
        sums[r * Vectors + v] = hn::MulAdd(factor, row[v], sums[r * Vectors + v]);
      }
    }
  }

  hn::Vec<D> sums[Rows * Vectors];
};
