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

/// Prefetches the weight rows that a kernel will use next. Kernels read many rows side by side,
/// which the hardware prefetcher follows poorly. This reads them in address order.
struct ReadAhead {
  /// Prefetches the next `bytes` bytes, which must span at most `Lines` cache lines.
  template <int Lines>
  HWY_INLINE void advance(int64_t bytes) {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Lines; ++i) prefetch<Cache::l2>(plane, offset + i * (bytes / Lines));
    offset += bytes;
  }

  const uint8_t* plane = nullptr;
  int64_t offset = 0;
};

/// The scales and zero points of `kLanes` weight rows, with one vector for each segment.
struct SegmentScales {
  static constexpr int64_t kSegments = 64;

  HWY_ALIGN float scales[kSegments][kLanes];
  HWY_ALIGN float zeros[kSegments][kLanes];  ///< Unused if the weight has no zero points.
};

/// The same scales and zero points as floats, in their stored order. The transposition is a
/// separate step, because it stalls if it directly follows the conversion's stores.
class ConvertedScales {
 public:
  /// Converts those of up to `kSegments` segments from column `first` on.
  HWY_NOINLINE ConvertedScales(const Planes& planes, Range rows, int64_t first)
      : planes_(planes),
        segment_(segment_columns(planes.matrix)),
        columns_{first,
                 std::min(first + SegmentScales::kSegments * segment_, planes.matrix.columns)},
        groups_(columns_.size() == planes.matrix.columns ? Range{0, planes.groups}
                                                         : planes.matrix.groups_of(columns_)) {
    const Matrix& matrix = planes.matrix;
    const bool is_per_row = matrix.scaling.block_rows == 1;
    const int64_t first_block = is_per_row ? rows.begin : matrix.block_of(rows.begin);
    int64_t blocks = 0;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(rows.begin + lane, rows.end - 1);
      blocks = (is_per_row ? row : matrix.block_of(row)) - first_block + 1;
      starts_[lane] = static_cast<int32_t>((blocks - 1) * groups_.size());
    }
    // Whole rows of scales are adjacent, so they convert in one run.
    const bool is_one_run = groups_.size() == planes.groups;
    const int64_t runs = is_one_run ? 1 : blocks;
    const int64_t start = first_block * planes.groups + groups_.begin;
    const Range run{start, start + (is_one_run ? blocks : 1) * groups_.size()};
    next_ = (first_block + blocks) * planes.groups + groups_.begin * kLanes;
    planes.convert_scales(run, scales_, runs, false);
    for (int64_t i = 0; planes.zero_points != nullptr && i < runs; ++i) {
      planes.convert_zeros(run.shifted(i * planes.groups), zeros_ + i * run.size(), 0);
    }
  }

  int64_t bytes_per_segment() const { return kLanes * bytes_of(planes_.matrix.scaling.type); }
  /// Returns the part of the next rows' scales that these segments should prefetch.
  ReadAhead read_ahead() const { return {planes_.scales, next_ * bytes_per_segment() / kLanes}; }

  /// The segments that pad the last block get zeros.
  HWY_INLINE void transpose_into(SegmentScales& to) const {
    transpose(scales_, to.scales);
    if (planes_.zero_points != nullptr) transpose(zeros_, to.zeros);
  }

 private:
  HWY_NOINLINE void transpose(const float* from, float (*to)[kLanes]) const {
    for (int64_t g = 0; g < groups_.size(); g += kLanes) {
      Words lines[kLanes];
      transpose_words([&](int lane) HWY_ATTR { return load_words(from + starts_[lane] + g); },
                      lines);
      SHARDFIT_UNROLLED
      for (int i = 0; i < kLanes; ++i) store_words(lines[i], to[g + i]);
    }
    const int shift = std::countr_zero(static_cast<uint64_t>(segment_));
    const int64_t used = (columns_.size() + segment_ - 1) >> shift;
    const int64_t group = planes_.matrix.scaling.group;
    for (int64_t s = used - 1; s > 0 && group != segment_; --s) {
      store_words(load_words(to[(columns_.begin + s * segment_) / group - groups_.begin]), to[s]);
    }
    for (int64_t s = used; s < round_up(columns_.size(), kBlockColumns) >> shift; ++s) {
      store_words(hn::Zero(Ints()), to[s]);
    }
  }

  const Planes& planes_;
  int64_t segment_;
  Range columns_;
  Range groups_;
  int64_t next_;  // An index into the weight's scales.
  int32_t starts_[kLanes];
  HWY_ALIGN float scales_[kLanes * SegmentScales::kSegments + kLanes];
  HWY_ALIGN float zeros_[kLanes * SegmentScales::kSegments + kLanes];
};
