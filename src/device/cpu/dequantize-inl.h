// Dequantizes weights to floats. Columns stay in stored order unless a function says otherwise.

template <class Body>
HWY_INLINE void with_quantized(Encoding encoding, const Body& body) {
  using enum Encoding;
  with_encoding<e4m3, e2m1, int8, uint8, uint6, uint5, uint4, uint3, uint2>(encoding, body);
}

/// Loads `kPair` codes as unscaled "numbers", which device/cpu/scales-inl.h defines. `column` must
/// be a multiple of `kPair`. The load may run past the end of the codes, which is safe because at
/// least one cache line of scales follows them.
template <Encoding E>
HWY_INLINE void load_numbers(const uint8_t* row, int64_t column, hn::Vec<Narrow> (&numbers)[2]) {
  constexpr int kBits = bits_of(E);
  constexpr int kHalf = kPair / 2;
  const Narrow d;
  const hn::RebindToSigned<Narrow> ints;
  const uint8_t* codes = row + static_cast<uint64_t>(column) / 8 * kBits;
  if constexpr (E == Encoding::e4m3) {
    const hn::Rebind<int16_t, Narrow> half;
    const auto bits = e4m3_as_f16<false>(hn::Twice<decltype(half)>(), codes);
    numbers[0] = upcast_f16(d, hn::LowerHalf(half, bits));
    // On Zen 3, going through memory is a third faster than extracting the upper half.
    HWY_ALIGN int16_t stored[kPair];
    hn::Store(bits, hn::Twice<decltype(half)>(), stored);
    asm("" : "+m"(stored));
    numbers[1] = upcast_f16(d, hn::Load(half, stored + kHalf));
    return;
  }
  SHARDFIT_UNROLLED
  for (int i = 0; i < 2; ++i) {
    const uint8_t* first = codes + i * kHalf * kBits / 8;
    if constexpr (E == Encoding::int8) {
      numbers[i] =
          hn::Add(upcast(d, reinterpret_cast<const int8_t*>(first)), hn::Set(d, zero_of(E)));
    } else if constexpr (kBits == 8) {
      const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Narrow>(), first);
      numbers[i] = hn::ConvertTo(d, hn::PromoteTo(ints, bytes));
    } else if constexpr (kBits > 4) {
      // Four codes fill at most three bytes, so each 128-bit block takes its codes from one word.
      const hn::RebindToUnsigned<Narrow> words;
      const auto fields_at = [&](auto part, int bit) HWY_ATTR {
        const auto shifts =
            hn::Add(hn::Mul(hn::Iota(part, 0), hn::Set(part, kBits)), hn::Set(part, bit % 8));
        return hn::Shr(hn::Set(part, word_at(codes + bit / 8)), shifts);
      };
      const auto fields = [&](auto all) HWY_ATTR {
        if constexpr (hn::MaxLanes(decltype(all)()) == 4) {
          return fields_at(all, i * kHalf * kBits);
        } else {
          const hn::Half<decltype(all)> half;
          return hn::Combine(all, fields_at(half, (i * kHalf + 4) * kBits),
                             fields_at(half, i * kHalf * kBits));
        }
      }(words);
      numbers[i] =
          hn::ConvertTo(d, hn::BitCast(ints, hn::And(fields, hn::Set(words, (1 << kBits) - 1))));
    } else {
      const hn::RebindToUnsigned<Narrow> words;
      const uint32_t word = word_at(first);
      const auto shifts = hn::Add(hn::Mul(hn::Iota(words, 0), hn::Set(words, kBits)),
                                  hn::Set(words, i * kHalf * kBits % 8));
      auto fields =
          hn::And(hn::Shr(hn::Set(words, word), shifts), hn::Set(words, (1 << kBits) - 1));
      if constexpr (E == Encoding::e2m1) {
        fields = e2m1_numbers(words, hn::Or(fields, hn::Set(words, 0x80808000)));
      }
      numbers[i] = hn::ConvertTo(d, hn::BitCast(ints, fields));
    }
  }
}

/// Dequantizes a range of columns within one quantization group.
template <Encoding E>
HWY_INLINE void dequantize_run(const uint8_t* row, Range columns, float scale, float zero,
                               float* out) {
  const Narrow d;
  const auto decode = [&](int64_t first, float* to) HWY_ATTR {
    hn::Vec<Narrow> numbers[2];
    load_numbers<E>(row, first, numbers);
    SHARDFIT_UNROLLED
    for (int i = 0; i < 2; ++i) {
      const auto weights = hn::Mul(hn::Sub(numbers[i], hn::Set(d, zero)), hn::Set(d, scale));
      hn::StoreU(weights, d, to + i * kPair / 2);
    }
  };
  int64_t k = columns.begin;
  if (HWY_LIKELY(k % kPair == 0)) {
    for (; k + kPair <= columns.end; k += kPair) decode(k, out + (k - columns.begin));
  }
  while (HWY_UNLIKELY(k < columns.end)) {
    float pair[kPair];
    const int64_t count = std::min(kPair - k % kPair, columns.end - k);
    decode(k - k % kPair, pair);
    std::copy_n(pair + k % kPair, count, out + (k - columns.begin));
    k += count;
  }
}

HWY_NOINLINE void dequantize(const Planes& planes, int64_t row, Range columns, float* out) {
  constexpr int64_t kBatch = 64;
  const int64_t group = planes.matrix.scaling.group;
  const uint8_t* codes = planes.codes + row * planes.row_bytes;
  const int64_t end = ceil_div(columns.end, group);
  with_quantized(planes.matrix.encoding, [&](auto encoding) HWY_ATTR {
    float scales[kBatch];
    float zeros[kBatch];
    for (int64_t first = columns.begin / group; first < end; first += kBatch) {
      const Range batch{first, std::min(first + kBatch, end)};
      planes.convert(row, batch, scales, zeros);
      for (int64_t g = batch.begin; g < batch.end; ++g) {
        const Range run{std::max(g * group, columns.begin), std::min((g + 1) * group, columns.end)};
        dequantize_run<encoding()>(codes, run, scales[g - first], zeros[g - first],
                                   out + (run.begin - columns.begin));
      }
    }
  });
}

/// Like `dequantize`, but undoes any act-order permutation. Permuted columns may be stored anywhere
/// in the row, so the whole row is then decoded.
void dequantize_in_order(const Planes& planes, int64_t row, Range columns, float* out) {
  if (planes.permutation == nullptr) return dequantize(planes, row, columns, out);
  constexpr int64_t kPiece = 128;
  float piece[kPiece];
  for (int64_t first = 0; first < planes.matrix.columns; first += kPiece) {
    const Range stored{first, std::min(first + kPiece, planes.matrix.columns)};
    dequantize(planes, row, stored, piece);
    for (int64_t i = 0; i < stored.size(); ++i) {
      const int64_t column = planes.permutation[first + i];
      if (columns.contains(column)) out[column - columns.begin] = piece[i];
    }
  }
}
