// The low-precision multiply-add instructions of each instruction set.
//
// Highway 1.0.3 has no target with dot-product instructions, so they are written in assembly. A
// kernel may use one only if `WorkerContext::extension` says that the CPU has it.
//
// Each assembly statement writes to a local copy. If it wrote to an element of an array, GCC would
// keep that whole array in memory.

using Bytes = hn::Repartition<uint8_t, Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
using Ints = hn::RebindToSigned<Floats>;
/// A vector of 32-bit words. A word holds four 8-bit values, two 16-bit values or one sum.
using Words = hn::Vec<Ints>;
constexpr int64_t kVectorBytes = kLanes * sizeof(float);

constexpr bool kMayHaveDot = HWY_TARGET != HWY_SSE4;
constexpr bool kMayHaveBf16 = HWY_TARGET == HWY_AVX3;
constexpr bool kIsArm = HWY_TARGET == HWY_NEON;

/// The ways to multiply a word of weights by a word of inputs.
enum class Product {
  /// Four 8-bit products, added to a 32-bit sum (VNNI, or Arm's SDOT). The inputs are signed. The
  /// weights are unsigned on x86 and signed on Arm.
  int8_dot,
  /// The same, but tiles use Arm's SMMLA, which multiplies two tokens by two weight rows.
  int8_matrix,
  /// Four 8-bit products, added in pairs to two 16-bit sums. Only small weights fit.
  int8_pairs,
  int16,  ///< Two 16-bit products, added to a 32-bit sum.
  bf16,   ///< Two bf16 products, added to a float sum.
};

constexpr int64_t value_bytes(Product product) {
  return product >= Product::int16 ? 2 : 1;
}

HWY_INLINE Words load_words(const void* from) {
  return hn::BitCast(Ints(), hn::LoadU(Bytes(), static_cast<const uint8_t*>(from)));
}

HWY_INLINE void store_words(Words words, void* to) {
  hn::StoreU(hn::BitCast(Bytes(), words), Bytes(), static_cast<uint8_t*>(to));
}

HWY_INLINE int32_t word_at(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return word;
}

/// Keeps a value in its register. Compilers otherwise reorder integer additions and spill sums.
HWY_INLINE void pin(Words& words) {
  auto raw = words.raw;
#if HWY_TARGET == HWY_NEON
  asm volatile("" : "+w"(raw));
#else
  asm volatile("" : "+v"(raw));
#endif
  words.raw = raw;
}

/// Multiplies bytes and adds adjacent products. The bytes of `any` are signed. The bytes of `small`
/// are unsigned and below 128, so nothing saturates.
HWY_INLINE Words byte_products(Words small, Words any) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_maddubs_epi16(small.raw, any.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_maddubs_epi16(small.raw, any.raw)};
#elif HWY_TARGET == HWY_SSE4
  return {_mm_maddubs_epi16(small.raw, any.raw)};
#else
  const int8x16_t a = vreinterpretq_s8_s32(small.raw);
  const int8x16_t b = vreinterpretq_s8_s32(any.raw);
  return Words(vreinterpretq_s32_s16(
      vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#endif
}

/// Multiplies signed 16-bit numbers, and adds adjacent products.
HWY_INLINE Words short_products(Words left, Words right) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_madd_epi16(left.raw, right.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_madd_epi16(left.raw, right.raw)};
#elif HWY_TARGET == HWY_SSE4
  return {_mm_madd_epi16(left.raw, right.raw)};
#else
  const int16x8_t a = vreinterpretq_s16_s32(left.raw);
  const int16x8_t b = vreinterpretq_s16_s32(right.raw);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#endif
}

/// Adds lanes of type `D` in the register that holds the sum. With a plain addition, GCC converts
/// between vector types. That makes it copy and spill a loop's running sums.
template <class D>
HWY_INLINE void add_in_place(Words& sum, Words more) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  auto raw = sum.raw;
  if constexpr (std::is_same_v<D, Shorts>) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(raw) : "v"(more.raw));
  } else {
    asm volatile("vpaddd %1, %0, %0" : "+v"(raw) : "v"(more.raw));
  }
  sum.raw = raw;
#else
  sum = hn::BitCast(Ints(), hn::Add(hn::BitCast(D(), sum), hn::BitCast(D(), more)));
  pin(sum);
#endif
}

template <Product P, class Sums>
HWY_INLINE void multiply_add(Sums& sum, Words weights, Words inputs) {
  if constexpr (P == Product::int8_pairs) {
    add_in_place<Shorts>(sum, byte_products(weights, inputs));
  } else if constexpr (P == Product::int16) {
    add_in_place<Ints>(sum, short_products(weights, inputs));
  } else {
    auto raw = sum.raw;
#if HWY_TARGET == HWY_AVX3
    if constexpr (P == Product::bf16) {
      asm volatile("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
    } else {
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
    }
#elif HWY_TARGET == HWY_AVX2
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(weights.raw), "x"(inputs.raw));
#elif HWY_TARGET == HWY_NEON
    asm(".arch armv8.2-a+crypto+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(raw)
        : "w"(weights.raw), "w"(inputs.raw));
#endif
    sum.raw = raw;
  }
}

/// Returns the products of each word, added as `multiply_add` adds them.
template <Product P>
HWY_INLINE Words multiply(Words weights, Words inputs) {
  if constexpr (P == Product::int8_pairs) return byte_products(weights, inputs);
  if constexpr (P == Product::int16) return short_products(weights, inputs);
  Words sum = hn::Zero(Ints());
  multiply_add<P>(sum, weights, inputs);
  return sum;
}

/// Converts the sums of `multiply_add` to one 32-bit sum per word.
template <Product P>
HWY_INLINE Words widen(Words sums) {
  return P == Product::int8_pairs ? short_products(sums, hn::Set(Ints(), 0x00010001)) : sums;
}

/// Returns the sum of each word's products, times 256.
template <Product P>
HWY_INLINE Words multiply_high_bytes(Words weights, Words inputs) {
  const Words sums = multiply<P>(weights, inputs);
  if constexpr (P == Product::int8_pairs) return short_products(sums, hn::Set(Ints(), 0x01000100));
  return hn::ShiftLeft<8>(sums);
}

/// Arm's SMMLA. Each operand holds two rows of eight bytes. The sums are those of input row 0 with
/// weight rows 0 and 1, and then those of input row 1.
template <class V>
HWY_INLINE void multiply_add_matrix([[maybe_unused]] V& sums, [[maybe_unused]] V weights,
                                    [[maybe_unused]] V inputs) {
#if HWY_TARGET == HWY_NEON
  auto raw = sums.raw;
  asm(".arch armv8.2-a+crypto+dotprod+i8mm\n smmla %0.4s, %1.16b, %2.16b"
      : "+w"(raw)
      : "w"(inputs.raw), "w"(weights.raw));
  sums.raw = raw;
#endif
}

/// Rounds two vectors of floats to bf16, in order. Only CPUs with `Product::bf16` may call this.
HWY_INLINE Words round_to_bf16([[maybe_unused]] Vector first, [[maybe_unused]] Vector second) {
  Words rounded = hn::Zero(Ints());
#if HWY_TARGET == HWY_AVX3
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded.raw) : "v"(first.raw), "v"(second.raw));
#endif
  return rounded;
}

/// Interleaves the 16-bit values in the lower half of a vector with those in its upper half. Only
/// CPUs with `Product::bf16` may call this.
HWY_INLINE Words interleave_halves(Words halves) {
#if HWY_TARGET == HWY_AVX3
  const Ints d;
  const Words order = hn::Add(hn::Mul(hn::Iota(d, 0), hn::Set(d, 0x10001)), hn::Set(d, 16 << 16));
  halves.raw = _mm512_permutexvar_epi16(order.raw, halves.raw);
#endif
  return halves;
}

/// Rounds a row of floats to bf16, and pads it with zeros to whole vectors. `out` may be `in`.
HWY_INLINE void round_row_to_bf16(const float* in, int64_t count, float* out) {
  const Floats d;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    store_words(round_to_bf16(hn::LoadU(d, in + i), hn::LoadU(d, in + i + kLanes)), out + i / 2);
  }
  if (i == count) return;
  HWY_ALIGN float last[2 * kLanes] = {};
  std::copy(in + i, in + count, last);
  store_words(round_to_bf16(hn::Load(d, last), hn::Load(d, last + kLanes)), out + i / 2);
}

/// Calls `body(std::true_type())` if `use_bf16` is set, and `body(std::false_type())` otherwise.
template <class Body>
HWY_INLINE void with_bf16(bool use_bf16, const Body& body) {
  if constexpr (kMayHaveBf16) {
    if (use_bf16) return body(std::true_type());
  }
  body(std::false_type());
}

/// A register tile whose operands are words of two bf16 values.
template <int Rows, int Vectors>
struct Bf16Tile : RegisterTile<Rows, Vectors> {
  HWY_INLINE Bf16Tile() {}

  HWY_INLINE void add_outer(const float* left, int64_t left_stride, const float* right) {
    Words row[Vectors];
    SHARDFIT_UNROLLED
    for (int v = 0; v < Vectors; ++v) row[v] = load_words(right + v * kLanes);
    add_row(left, left_stride, row);
  }
  HWY_INLINE void add_row(const float* left, int64_t left_stride, const Words (&row)[Vectors]) {
    SHARDFIT_UNROLLED
    for (int r = 0; r < Rows; ++r) {
      const Words word = hn::Set(Ints(), word_at(left + r * left_stride));
      SHARDFIT_UNROLLED
      for (int v = 0; v < Vectors; ++v) {
        multiply_add<Product::bf16>(this->sums[r * Vectors + v], row[v], word);
      }
    }
  }
};

/// Splits `a` and `b` into their even and their odd elements. With `Blocks`, an element is a
/// 128-bit block. Otherwise it is a word, and each 128-bit block is split separately.
template <bool Blocks>
HWY_INLINE void unzip(Words a, Words b, Words& evens, Words& odds) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Blocks) {
    evens = {_mm512_shuffle_i32x4(a.raw, b.raw, 0x88)};
    odds = {_mm512_shuffle_i32x4(a.raw, b.raw, 0xdd)};
  } else {
    const __m512 left = _mm512_castsi512_ps(a.raw);
    const __m512 right = _mm512_castsi512_ps(b.raw);
    evens = {_mm512_castps_si512(_mm512_shuffle_ps(left, right, 0x88))};
    odds = {_mm512_castps_si512(_mm512_shuffle_ps(left, right, 0xdd))};
  }
#elif HWY_TARGET == HWY_AVX2
  if constexpr (Blocks) {
    evens = hn::ConcatLowerLower(Ints(), b, a);
    odds = hn::ConcatUpperUpper(Ints(), b, a);
  } else {
    const __m256 left = _mm256_castsi256_ps(a.raw);
    const __m256 right = _mm256_castsi256_ps(b.raw);
    evens = {_mm256_castps_si256(_mm256_shuffle_ps(left, right, 0x88))};
    odds = {_mm256_castps_si256(_mm256_shuffle_ps(left, right, 0xdd))};
  }
#else
  evens = hn::ConcatEven(Ints(), b, a);
  odds = hn::ConcatOdd(Ints(), b, a);
#endif
}

/// Transposes `kLanes` vectors of words. `load(row)` is called for each row in order, and lane i of
/// every result comes from row i. Each `Added` adjacent words of a row are summed into one result.
template <int Added = 1, int Rows = kLanes, class Load>
HWY_INLINE void transpose_words(const Load& load, Words* results, int first = 0) {
  if constexpr (Rows == 1) {
    results[0] = load(first);
  } else {
    constexpr int kHalf = std::max(1, Rows / 2 / Added);
    Words a[kHalf];
    Words b[kHalf];
    transpose_words<Added, Rows / 2>(load, a, first);
    transpose_words<Added, Rows / 2>(load, b, first + Rows / 2);
    SHARDFIT_UNROLLED
    for (int i = 0; i < kHalf; ++i) {
      Words odds;
      unzip<(Rows > 4)>(a[i], b[i], results[i], odds);
      if constexpr (Rows <= Added) {
        results[i] = hn::Add(results[i], odds);
      } else {
        results[kHalf + i] = odds;
      }
    }
  }
}
