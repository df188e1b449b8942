// Quantizes the input of a matmul to integers.
//
// For 8-bit weights, a token's input is stored as int16 values and one float scale. Without a
// dot-product instruction, int8 values would saturate or be no faster.
//
// For 4-bit weights, it is stored as int8 values, one int16 multiplier for every 16 values, and one
// float scale. An outlier then costs precision for only 15 other values. The multiplier is free,
// because the instruction that widens 16-bit sums also multiplies them.

constexpr int64_t kVectorBytes = kLanes * sizeof(float);
constexpr int64_t kBlock = 32;
constexpr float kInt8Max = 127;
constexpr float kInt16Max = 32767;

/// The layout of the quantized input for `Bits`-bit weights. For each vector of codes, the input
/// has a vector of even columns, a vector of odd columns and, for 4 bits, a vector of multipliers.
/// This matches how masks and shifts split the codes.
template <int Bits>
struct InputLayout {
  static constexpr int64_t kColumns = kVectorBytes * 8 / Bits;
  static constexpr int64_t kBytes = (Bits == 4 ? 3 : 2) * kVectorBytes;
  static constexpr int64_t kMultipliers = 2 * kVectorBytes;

  /// Returns the byte offset of an even column.
  static constexpr int64_t at(uint64_t column) {
    return static_cast<int64_t>(column / kColumns * kBytes + column % kColumns * Bits / 8);
  }
};

/// Returns the right shift that maps a column to its quantization group.
int group_shift(const Matrix& matrix) {
  return matrix.groups() == 1 ? 62 : std::countr_zero(static_cast<uint64_t>(matrix.scaling.group));
}

/// Finds the smallest multipliers that make `kBlock` input values fit in int8. There are two
/// multipliers. Of every eight columns, the first four use one and the last four use the other.
/// Returns the two packed into 32 bits. `found[0]` receives the multiplier of each lane for the
/// first vector of a pair, and `found[1]` for the second.
HWY_INLINE uint32_t find_multipliers(const float* block, float inverse_scale,
                                     hn::Vec<Narrow> (&found)[2]) {
  constexpr int64_t kVectors = 16 / kPair;  // Vectors per eight columns.
  const Narrow d;
  SHARDFIT_UNROLLED
  for (int64_t v = 0; v < kVectors; ++v) {
    auto largest = hn::Zero(d);
    SHARDFIT_UNROLLED
    for (int64_t i = 4 * v; i < kBlock; i += 8)
      largest = hn::Max(largest, hn::Abs(hn::LoadU(d, block + i)));
    largest = hn::Max(largest, hn::Shuffle2301(largest));
    largest = hn::Max(largest, hn::Shuffle1032(largest));
    const auto needed = hn::Ceil(hn::Mul(largest, hn::Set(d, inverse_scale / kInt8Max)));
    found[1] = found[v] = hn::Clamp(needed, hn::Set(d, 1.0F), hn::Set(d, kInt16Max));
  }
  const hn::RebindToUnsigned<Narrow> words;
  const auto first = [&](hn::Vec<Narrow> some) HWY_ATTR {
    return hn::GetLane(hn::BitCast(words, hn::ConvertTo(hn::RebindToSigned<Narrow>(), some)));
  };
  return first(found[0]) | first(hn::Reverse(d, found[1])) << 16;
}

template <int Bits>
void quantize_row(const float* in, const Planes& planes, const QuantizedRow& layout,
                  std::byte* row) {
  using Value = std::conditional_t<Bits == 4, int8_t, int16_t>;
  // A smaller maximum would give a scale whose inverse overflows.
  constexpr float kMinAbsMax = 0x1p-100F;
  const Narrow d;
  const hn::RebindToSigned<Narrow> ints;
  const hn::Rebind<Value, Narrow> values;
  const int64_t k_size = planes.matrix.columns;
  const int shift = group_shift(planes.matrix);

  const MinMax bounds = min_max_of(in, k_size);
  const float token_scale = std::max({-bounds.min, bounds.max, kMinAbsMax}) /
                            (Bits == 4 ? kInt8Max * kInt16Max : kInt16Max);
  // Every sum is multiplied by this scale, so a NaN here propagates a non-finite input to the
  // output.
  *reinterpret_cast<float*>(row + layout.unit) = bounds.all_finite ? token_scale : NAN;
  auto* sums = reinterpret_cast<float*>(row + layout.sums);
  std::fill(row + layout.sums, row + layout.unit, std::byte{0});

  const float inverse_scale = 1 / token_scale;
  auto sum = hn::Zero(d);
  for (int64_t first = 0; first < layout.columns; first += kBlock) {
    float gathered[kBlock];
    const float* block = gathered;
    if (first + kBlock <= k_size && planes.permutation == nullptr) {
      block = in + first;
    } else {
      for (int64_t k = first; k < first + kBlock; ++k) {
        gathered[k - first] =
            k >= k_size ? 0 : in[planes.permutation == nullptr ? k : planes.permutation[k]];
      }
    }
    hn::Vec<Narrow> multipliers[2] = {hn::Set(d, 1.0F), hn::Set(d, 1.0F)};
    if constexpr (Bits == 4) {
      const hn::CappedTag<uint32_t, kBlock / 8> words;
      hn::StoreU(hn::Set(words, find_multipliers(block, inverse_scale, multipliers)), words,
                 reinterpret_cast<uint32_t*>(row + InputLayout<4>::at(first) +
                                             InputLayout<4>::kMultipliers));
    }
    const auto rounded = [&](int64_t i, int half) HWY_ATTR {
      const auto factor = hn::Div(hn::Set(d, inverse_scale), multipliers[half]);
      return hn::Round(hn::Mul(hn::LoadU(d, block + i + half * kPair / 2), factor));
    };
    SHARDFIT_UNROLLED
    for (int64_t i = 0; i < kBlock; i += kPair) {
      const auto low = rounded(i, 0);
      const auto high = rounded(i, 1);
      const auto store = [&](hn::Vec<Narrow> some, int64_t offset) HWY_ATTR {
        hn::StoreU(hn::DemoteTo(values, hn::ConvertTo(ints, some)), values,
                   reinterpret_cast<Value*>(row + InputLayout<Bits>::at(first + i) + offset));
      };
      store(hn::ConcatEven(d, high, low), 0);
      store(hn::ConcatOdd(d, high, low), kVectorBytes);
      sum = hn::Add(sum, hn::MulAdd(low, multipliers[0], hn::Mul(high, multipliers[1])));
      const int64_t next = first + i + kPair;
      if (next >> shift != (next - 1) >> shift || next == layout.columns) {
        sums[(next - 1) >> shift] = sum_of(d, sum);
        sum = hn::Zero(d);
      }
    }
  }
}

/// Splits a vector of codes into its even and its odd columns, as the unscaled "numbers" of
/// device/cpu/scales-inl.h.
template <Encoding E>
HWY_INLINE void split_codes(hn::Vec<Ints> codes, hn::Vec<Ints>& evens, hn::Vec<Ints>& odds) {
  const Ints d;
  const hn::RebindToUnsigned<Shorts> halves;
  if constexpr (E == Encoding::int8) codes = hn::Xor(codes, hn::BitCast(d, hn::Set(Bytes(), 0x80)));
  odds = hn::BitCast(d, hn::ShiftRight<bits_of(E)>(hn::BitCast(halves, codes)));
  const auto mask = hn::Set(d, bits_of(E) == 4 ? 0x0f0f0f0f : 0x00ff00ff);
  evens = hn::And(codes, mask);
  if constexpr (bits_of(E) == 4) odds = hn::And(odds, mask);
  if constexpr (E == Encoding::e2m1) {
    evens = e2m1_numbers(d, evens);
    odds = e2m1_numbers(d, odds);
  }
}

HWY_INLINE hn::Vec<Ints> load_ints(const void* from) {
  return hn::BitCast(Ints(), hn::LoadU(Bytes(), static_cast<const uint8_t*>(from)));
}

struct QuantizedInput {
  const std::byte* row(int64_t token) const { return rows + token * layout.bytes; }
  const float* sums(int64_t token) const {
    return reinterpret_cast<const float*>(row(token) + layout.sums);
  }
  float token_scale(int64_t token) const {
    return *reinterpret_cast<const float*>(row(token) + layout.unit);
  }

  const std::byte* rows;
  QuantizedRow layout;
  int group_shift;
};
