// Integer multiply-add instructions that Highway 1.0.3 lacks, for each instruction set.

using Bytes = hn::Repartition<uint8_t, Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
using Ints = hn::RebindToSigned<Floats>;

/// Multiplies bytes and adds adjacent products. The bytes of `any` are signed. The bytes of `small`
/// are unsigned and below 128, so nothing saturates.
HWY_INLINE hn::Vec<Shorts> byte_products(hn::Vec<Ints> small, hn::Vec<Ints> any) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_maddubs_epi16(small.raw, any.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_maddubs_epi16(small.raw, any.raw)};
#elif HWY_TARGET == HWY_SSE4
  return {_mm_maddubs_epi16(small.raw, any.raw)};
#else
  const int8x16_t a = vreinterpretq_s8_s32(small.raw);
  const int8x16_t b = vreinterpretq_s8_s32(any.raw);
  return hn::Vec<Shorts>(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

/// Multiplies signed 16-bit numbers, and adds neighbouring products.
HWY_INLINE hn::Vec<Ints> short_products(hn::Vec<Ints> left, hn::Vec<Ints> right) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_madd_epi16(left.raw, right.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_madd_epi16(left.raw, right.raw)};
#elif HWY_TARGET == HWY_SSE4
  return {_mm_madd_epi16(left.raw, right.raw)};
#else
  const int16x8_t a = vreinterpretq_s16_s32(left.raw);
  const int16x8_t b = vreinterpretq_s16_s32(right.raw);
  return hn::Vec<Ints>(
      vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#endif
}

/// Keeps a running sum in its register. Compilers otherwise reorder integer additions and spill
/// registers.
template <class V>
HWY_INLINE void pin(V& sum) {
#if HWY_TARGET == HWY_NEON
  asm volatile("" : "+w"(sum.raw));
#else
  asm volatile("" : "+v"(sum.raw));
#endif
}

/// Computes `sum += more` in the register that holds the sum. With a plain addition, GCC converts
/// between vector types. That makes it copy and spill a loop's running sums.
template <class V>
HWY_INLINE void add_in_place(V& sum, V more) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  if constexpr (sizeof(hn::TFromV<V>) == 2) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum.raw) : "v"(more.raw));
  } else {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(more.raw));
  }
#else
  sum = hn::Add(sum, more);
  pin(sum);
#endif
}
