// Turns a weight's stored codes and scales into the operands of the low-precision products.

/// Returns a vector with one `Bits`-bit field of a bit stream in each byte. It reads a whole
/// vector.
template <int Bits>
HWY_INLINE Words unpack_fields(const uint8_t* stream) {
  if constexpr (Bits >= 8) {
    return load_words(stream);
  } else {
    // Each 128-bit block gets the words that hold its 16 fields. Each 16-bit lane then gets the two
    // bytes that hold a pair of fields. A multiplication moves the pair to the top of the lane.
    struct Tables {
      int32_t words[kLanes];
      uint8_t bytes[kVectorBytes];
      uint16_t factors[kVectorBytes / 2];
    };
    static constexpr Tables kTables = [] {
      Tables tables{};
      for (int pair = 0; pair < kVectorBytes / 2; ++pair) {
        const int first_word = pair / 8 * 2 * Bits / 4;
        const int bit = pair * 2 * Bits - 32 * first_word;
        tables.words[pair / 2] = first_word + pair / 2 % 4;
        tables.bytes[2 * pair] = bit / 8;
        tables.bytes[2 * pair + 1] = bit / 8 + 1;
        tables.factors[pair] = 1 << (16 - 2 * Bits - bit % 8);
      }
      return tables;
    }();
    const Ints d;
    const hn::RebindToUnsigned<Shorts> halves;
    Words words = load_words(stream);
    if constexpr (kLanes > 4) {
      words = hn::TableLookupLanes(words, hn::IndicesFromVec(d, load_words(kTables.words)));
    }
    const auto pairs =
        hn::Mul(hn::BitCast(halves, hn::TableLookupBytes(words, load_words(kTables.bytes))),
                hn::LoadU(halves, kTables.factors));
    const auto odds = hn::And(hn::ShiftRight<8 - Bits>(pairs), hn::Set(halves, 0xff00));
    return hn::BitCast(
        d, hn::OrAnd(odds, hn::ShiftRight<16 - 2 * Bits>(pairs), hn::Set(halves, (1 << Bits) - 1)));
  }
}

/// Converts the e4m3 code in the high byte of each 16-bit lane to bf16, exactly.
template <class V>
HWY_INLINE V e4m3_as_bf16(V codes) {
#if HWY_TARGET == HWY_AVX3
  // The sign, exponent and mantissa move to their places. Adding 120 to the exponent completes a
  // normal number. A subnormal one needs another addend for each mantissa.
  alignas(64) static constexpr uint16_t kAddends[32] = {0,      0x3af0, 0x3b60, 0x3b90,
                                                        0x3bc0, 0x3bd0, 0x3be0, 0x3bf0};
  const __m512i placed = _mm512_and_si512(_mm512_srai_epi16(codes.raw, 4),
                                          _mm512_set1_epi16(static_cast<int16_t>(0x87f0)));
  const __m512i addends = _mm512_mask_permutexvar_epi16(
      _mm512_set1_epi16(0x3c00), _mm512_testn_epi16_mask(placed, _mm512_set1_epi16(0x0780)),
      _mm512_srli_epi16(placed, 4), _mm512_load_si512(kAddends));
  codes.raw = _mm512_add_epi16(placed, addends);
#endif
  return codes;
}

/// Returns the value of a multiplied code that stands for a weight of zero.
constexpr int32_t zero_operand(Encoding encoding, Product product) {
  const bool is_signed = kIsArm && bits_of(encoding) == 8 && product != Product::int16;
  return is_signed ? 0 : static_cast<int32_t>(zero_of(encoding));
}

/// Describes how the codes of encoding `E` become operands of product `P`.
template <Encoding E, Product P>
struct Codes {
  static constexpr int kBits = bits_of(E);
  /// `load` puts two codes of up to 4 bits in each byte.
  static constexpr bool kIsNarrow = kBits <= 4;
  /// The columns of one loaded vector, and the bytes that they take in the weight.
  static constexpr int64_t kColumns =
      kIsNarrow ? 2 * kVectorBytes : kVectorBytes / (kBits / 16 + 1);
  static constexpr int64_t kBytes = kColumns * kBits / 8;
  /// A loaded vector splits into this many operands.
  static constexpr int kParts = kColumns * value_bytes(P) / kVectorBytes;

  static HWY_INLINE Words load(const uint8_t* codes) {
    return unpack_fields < kIsNarrow ? 2 * kBits : kBits > (codes);
  }

  /// With two parts, integer codes split into even and odd columns. FP8 codes split into the first
  /// and the second half of each word.
  static HWY_INLINE void split(Words codes, Words (&parts)[kParts]) {
    const Ints d;
    if constexpr (kBits == 8 && E != Encoding::e4m3 &&
                  (E == Encoding::int8) == (zero_operand(E, P) != 0)) {
      codes = hn::Xor(codes, hn::BitCast(d, hn::Set(Bytes(), 0x80)));
    }
    if constexpr (kParts == 1) {
      parts[0] = codes;
    } else if constexpr (E == Encoding::e4m3) {
      alignas(16) static constexpr uint8_t kHalves[2][16] = {
          {0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13},
          {2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15}};
      SHARDFIT_UNROLLED
      for (int i = 0; i < 2; ++i) {
        parts[i] = e4m3_as_bf16(
            hn::BitCast(d, hn::TableLookupBytes(codes, hn::LoadDup128(Bytes(), kHalves[i]))));
      }
    } else {
      const hn::RebindToUnsigned<Shorts> halves;
      const Words mask = hn::Set(d, kIsNarrow ? 0x01010101 * ((1 << kBits) - 1) : 0x00ff00ff);
      parts[0] = hn::And(codes, mask);
      parts[1] =
          hn::BitCast(d, hn::ShiftRight<(kIsNarrow ? kBits : 8)>(hn::BitCast(halves, codes)));
      if constexpr (kIsNarrow) parts[1] = hn::And(parts[1], mask);
      if constexpr (E == Encoding::e2m1) {
        parts[0] = e2m1_numbers(d, parts[0]);
        parts[1] = e2m1_numbers(d, parts[1]);
      }
    }
  }
};

/// Gives a kernel the codes of `kLanes` weight rows. A kernel loads whole vectors from every row.
/// Where that would read memory that it must not, it gets a copy that is padded with zeros.
class CodeRows {
 public:
  /// Integer kernels may read past the end of a row, because the input is zero there. Float kernels
  /// may not, because zero times NaN is not zero.
  HWY_INLINE CodeRows(const Planes& planes, Range rows, bool may_pass_row_end)
      : first_(planes.codes + rows.begin * planes.row_bytes),
        row_bytes_(planes.row_bytes),
        rows_(rows.size()),
        readable_(rows_ < kLanes     ? 0
                  : may_pass_row_end ? (planes.matrix.rows - rows.end + 1) * row_bytes_
                                     : row_bytes_) {}

  /// Returns the first row's codes at `offset`, and sets `stride` to the distance between rows.
  /// `reach` bytes may be read from there.
  HWY_INLINE const uint8_t* at(int64_t offset, int64_t reach, int64_t& stride) {
    stride = row_bytes_;
    if (HWY_LIKELY(can_read(offset + reach))) return first_ + offset;
    stride = kMaxReach;
    return padded(offset, reach);
  }

  int64_t row_bytes() const { return row_bytes_; }
  bool can_read(int64_t bytes_of_row) const { return bytes_of_row <= readable_; }

  static constexpr int64_t kMaxReach = kBlockColumns + kVectorBytes;

 private:
  HWY_NOINLINE const uint8_t* padded(int64_t offset, int64_t reach) {
    std::memset(copy_, 0, sizeof(copy_));
    for (int64_t row = 0; row < rows_; ++row) {
      std::memcpy(copy_ + row * kMaxReach, first_ + row * row_bytes_ + offset,
                  std::min(reach, row_bytes_ - offset));
    }
    return copy_;
  }

  const uint8_t* first_;
  int64_t row_bytes_;
  int64_t rows_;
  int64_t readable_;
  uint8_t copy_[kLanes * kMaxReach];
};

/// The scales and zero points of `kLanes` weight rows, with one vector for each segment.
struct SegmentScales {
  static constexpr int64_t kSegments = 64;

  /// Fills the vectors for up to `kSegments` segments from column `first` on. The segments that pad
  /// the last block get zeros.
  HWY_NOINLINE void decode(const Planes& planes, Range rows, int64_t first) {
    const Matrix& matrix = planes.matrix;
    const int64_t segment = segment_columns(matrix);
    const int64_t group = matrix.scaling.group;
    const int64_t end = std::min(first + kSegments * segment, matrix.columns);
    const Range groups = matrix.groups_of({first, end});
    const bool is_per_row = matrix.scaling.block_rows == 1;
    const int64_t first_block = is_per_row ? rows.begin : matrix.block_of(rows.begin);
    int32_t starts[kLanes];
    int64_t blocks = 0;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(rows.begin + lane, rows.end - 1);
      blocks = (is_per_row ? row : matrix.block_of(row)) - first_block + 1;
      starts[lane] = static_cast<int32_t>((blocks - 1) * groups.size());
    }
    // Whole rows of scales are adjacent, so they convert in one run.
    const int64_t runs = groups.size() == planes.groups ? 1 : blocks;
    const int64_t start = first_block * planes.groups + groups.begin;
    const Range run{start, start + blocks / runs * groups.size()};

    const int64_t used = ceil_div(end - first, segment);
    const int64_t padded = round_up(end - first, kBlockColumns) / segment;
    HWY_ALIGN float converted[kLanes * kSegments + kLanes];
    const auto transpose_into = [&](float(&to)[kSegments][kLanes]) HWY_ATTR {
      for (int64_t g = 0; g < groups.size(); g += kLanes) {
        Words lines[kLanes];
        transpose_words([&](int lane) HWY_ATTR { return load_words(converted + starts[lane] + g); },
                        lines);
        SHARDFIT_UNROLLED
        for (int i = 0; i < kLanes; ++i) store_words(lines[i], to[g + i]);
      }
      for (int64_t s = used - 1; s > 0 && group != segment; --s) {
        store_words(load_words(to[(first + s * segment) / group - groups.begin]), to[s]);
      }
      for (int64_t s = used; s < padded; ++s) store_words(hn::Zero(Ints()), to[s]);
    };
    planes.convert_scales(run, converted, runs);
    transpose_into(scales);
    if (planes.zero_points == nullptr) return;
    for (int64_t i = 0; i < runs; ++i) {
      planes.convert_zeros(run.shifted(i * planes.groups), converted + i * run.size(), 0);
    }
    transpose_into(zeros);
  }

  HWY_ALIGN float scales[kSegments][kLanes];
  HWY_ALIGN float zeros[kSegments][kLanes];  ///< Unused if the weight has no zero points.
};

/// Prefetches the weight rows that a kernel will use next. Kernels read many rows side by side,
/// which the hardware prefetcher follows poorly. This reads them in address order.
struct ReadAhead {
  /// Prefetches the next `bytes` bytes, which must span at most `Lines` cache lines.
  template <int Lines>
  HWY_INLINE void advance(int64_t bytes) {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Lines; ++i) prefetch(codes, offset + i * (bytes / Lines));
    offset += bytes;
  }

  const uint8_t* codes = nullptr;
  int64_t offset = 0;
};
