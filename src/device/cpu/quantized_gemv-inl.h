// Integer GEMV: the matmul of one token, computed straight from the stored rows.
//
// It takes `kLanes` adjacent rows at a time. Each row's codes are multiplied by the input as they
// lie. A transposition then sums the lanes of each segment, and leaves one row in each lane.
//
// Short rows are read side by side. Long rows are read one after another, because the memory system
// is fastest in address order.

constexpr int64_t kLongRowBytes = 1024;

template <int Count>
HWY_INLINE void load_inputs(const std::byte* values, Words (&inputs)[Count]) {
  SHARDFIT_UNROLLED
  for (int i = 0; i < Count; ++i) inputs[i] = load_words(values + i * kVectorBytes);
}

/// Returns the products of a row's codes in `Vectors` vectors with the input, as 32-bit sums.
template <Encoding E, Product P, int Vectors>
HWY_INLINE Words row_products(const uint8_t* codes, const Words* inputs) {
  using Format = Codes<E, P>;
  // The 16-bit sums have room for the products of two vectors.
  if constexpr (P == Product::int8_pairs && Vectors > 2) {
    return hn::Add(row_products<E, P, 2>(codes, inputs),
                   row_products<E, P, Vectors - 2>(codes + 2 * Format::kBytes, inputs + 4));
  }
  Words sums;
  SHARDFIT_UNROLLED
  for (int v = 0; v < Vectors; ++v) {
    Words loaded = Format::load(codes + v * Format::kBytes);
    pin(loaded);
    Words parts[Format::kParts];
    Format::split(loaded, parts);
    SHARDFIT_UNROLLED
    for (int i = 0; i < Format::kParts; ++i) {
      if (v == 0 && i == 0) {
        sums = multiply<P>(parts[i], inputs[0]);
      } else {
        multiply_add<P>(sums, parts[i], inputs[v * Format::kParts + i]);
      }
    }
  }
  return widen<P>(sums);
}

/// Returns the products of an outlier's high byte with its weights. `words` holds each row's codes
/// from the byte in which that weight starts.
template <Encoding E, Product P>
HWY_INLINE Words outlier_products(Words words, const SegmentInfo& info) {
  using Format = Codes<E, P>;
  const Ints d;
  Words parts[Format::kParts];
  const Words codes = hn::ShiftRightSame(words, info.outlier_column * bits_of(E) % 8);
  Format::split(hn::And(codes, hn::Set(d, (1 << bits_of(E)) - 1)), parts);
  return hn::ShiftLeft<8>(widen<P>(multiply<P>(parts[0], hn::Set(d, info.outlier_high))));
}

/// Adds segment `s` of `kLanes` rows to `total`. `sums` lacks the offset and the outlier.
template <Encoding E, Product P, int64_t Segment>
HWY_INLINE Vector add_row_sums(Vector total, Words sums, Words outlier_words,
                               const SegmentInfo& info, const SegmentScales& scales, int64_t s,
                               bool has_zeros) {
  sums = hn::Add(sums, hn::Set(Ints(), info.offset));
  if constexpr (has_outliers(P, Segment)) {
    sums = hn::Add(sums, outlier_products<E, P>(outlier_words, info));
  }
  return add_segment(total, sums, info, hn::Load(Floats(), scales.scales[s]), has_zeros,
                     scales.zeros[s]);
}

/// Like `dot_rows`, but reads one row after another. Its segments are whole blocks.
template <Encoding E, Product P>
HWY_NOINLINE void dot_long_rows(const uint8_t* codes, int64_t row_bytes,
                                const QuantizedInput& input, Range k_range,
                                const SegmentScales& scales, bool has_zeros, float* totals) {
  using Format = Codes<E, P>;
  constexpr int kVectors = kBlockColumns / Format::kColumns;
  constexpr int64_t kBlockBytes = kVectors * Format::kBytes;
  constexpr int64_t kReadAheadBytes = 8192;
  constexpr bool kHasOutliers = has_outliers(P, kBlockColumns);
  const int64_t blocks = ceil_div(k_range.size(), kBlockColumns);
  const SegmentInfo* infos = input.infos + k_range.begin / kBlockColumns;
  int32_t outlier_bytes[SegmentScales::kSegments];
  for (int64_t s = 0; kHasOutliers && s < blocks; ++s) {
    outlier_bytes[s] = infos[s].outlier_column * bits_of(E) / 8;
  }

  // The first index is a run of `kLanes` blocks. The others are the row and the block in the run.
  HWY_ALIGN int32_t sums[SegmentScales::kSegments / kLanes][kLanes][kLanes];
  HWY_ALIGN int32_t outlier_words[SegmentScales::kSegments / kLanes][kLanes][kLanes];
  for (int row = 0; row < kLanes; ++row, codes += row_bytes) {
    for (int64_t first = 0; first < blocks; first += kLanes) {
      const uint8_t* run = codes + first * kBlockBytes;
      const std::byte* values =
          input.values + (k_range.begin + first * kBlockColumns) * value_bytes(P);
      int32_t* words = outlier_words[first / kLanes][row];
      Words found;
      transpose_words<kLanes>(
          [&](int i) HWY_ATTR SHARDFIT_INLINE {
            if (HWY_UNLIKELY(first + i >= blocks)) return hn::Zero(Ints());
            const uint8_t* block = run + i * kBlockBytes;
            prefetch_bytes<kBlockBytes>(block, kReadAheadBytes);
            if constexpr (kHasOutliers) {
              words[i] = word_at(block + outlier_bytes[first + i]);
              asm("" : "+m"(words[i]));  // Keeps the copy out of the vector units.
            }
            Words inputs[kVectors * Format::kParts];
            load_inputs(values + i * sizeof(inputs), inputs);
            return row_products<E, P, kVectors>(block, inputs);
          },
          &found);
      store_words(found, sums[first / kLanes][row]);
    }
  }

  Vector total = hn::Load(Floats(), totals);
  for (int64_t first = 0; first < blocks; first += kLanes) {
    Words by_block[2][kLanes] = {};
    for (int i = 0; i < (kHasOutliers ? 2 : 1); ++i) {
      const auto& rows = (i == 0 ? sums : outlier_words)[first / kLanes];
      transpose_words([&](int row) HWY_ATTR { return load_words(rows[row]); }, by_block[i]);
    }
    for (int64_t s = first; s < std::min(first + kLanes, blocks); ++s) {
      total = add_row_sums<E, P, kBlockColumns>(
          total, by_block[0][s - first], by_block[1][s - first], infos[s], scales, s, has_zeros);
    }
  }
  hn::Store(total, Floats(), totals);
}

/// Adds the products of `kLanes` rows and a range of K to `totals`. `scales` starts at that range.
template <Encoding E, Product P, int64_t Segment>
HWY_NOINLINE void dot_rows(CodeRows& rows, const QuantizedInput& input, Range k_range,
                           const SegmentScales& scales, bool has_zeros, ReadAhead& read_ahead,
                           float* totals) {
  using Format = Codes<E, P>;
  // A step is one segment, or one vector if that is longer.
  constexpr int64_t kStep = std::max(Segment, Format::kColumns);
  constexpr int kVectors = kStep / Format::kColumns;
  constexpr int kSegments = kStep / Segment;
  constexpr int64_t kStepBytes = kVectors * Format::kBytes;
  constexpr int64_t kReach = kStepBytes + std::max<int64_t>(kVectorBytes - Format::kBytes, 4);
  static_assert(kReach <= CodeRows::kMaxReach);
  constexpr bool kHasOutliers = has_outliers(P, Segment);

  int64_t offset = k_range.begin / kStep * kStepBytes;
  if constexpr (Segment == kBlockColumns) {
    const int64_t reach = ceil_div(k_range.size(), kStep) * kStepBytes + kReach;
    if (rows.row_bytes() >= kLongRowBytes && rows.can_read(offset + reach)) {
      int64_t stride = 0;
      const uint8_t* codes = rows.at(offset, reach, stride);
      return dot_long_rows<E, P>(codes, stride, input, k_range, scales, has_zeros, totals);
    }
  }
  Vector total = hn::Load(Floats(), totals);
  ReadAhead ahead = read_ahead;
  const SegmentInfo* infos = input.infos + k_range.begin / Segment;
  const std::byte* values = input.values + k_range.begin * value_bytes(P);
  for (int64_t s = 0; s * Segment < k_range.size();
       s += kSegments, offset += kStepBytes, values += kStep * value_bytes(P)) {
    int64_t stride = 0;
    const uint8_t* codes = rows.at(offset, kReach, stride);
    Words inputs[kVectors * Format::kParts];
    load_inputs(values, inputs);
    int64_t outlier_bytes[kSegments] = {};
    HWY_ALIGN int32_t outlier_words[kSegments][kLanes];
    SHARDFIT_UNROLLED
    for (int i = 0; i < (kHasOutliers ? kSegments : 0); ++i) {
      outlier_bytes[i] = (i * Segment + infos[s + i].outlier_column) * bits_of(E) / 8;
    }

    Words sums[kSegments];
    transpose_words<kLanes / kSegments>(
        [&](int row) HWY_ATTR SHARDFIT_INLINE {
          if (row % 4 == 0) ahead.advance<ceil_div(4 * kStepBytes, kCacheLine)>(4 * kStepBytes);
          SHARDFIT_UNROLLED
          for (int i = 0; i < (kHasOutliers ? kSegments : 0); ++i) {
            outlier_words[i][row] = word_at(codes + outlier_bytes[i]);
            asm("" : "+m"(outlier_words[i][row]));  // Keeps the copy out of the vector units.
          }
          const Words products = row_products<E, P, kVectors>(codes, inputs);
          codes += stride;
          asm("" : "+r"(codes));  // Stops GCC from holding every row's address on the stack.
          return products;
        },
        sums);

    SHARDFIT_UNROLLED
    for (int i = 0; i < kSegments; ++i) {
      total = add_row_sums<E, P, Segment>(total, sums[i], load_words(outlier_words[i]),
                                          infos[s + i], scales, s + i, has_zeros);
    }
  }
  read_ahead = ahead;
  hn::Store(total, Floats(), totals);
}

template <Encoding E, Product P>
constexpr auto dot_rows_for(int64_t segment) {
  return segment == 16   ? dot_rows<E, P, 16>
         : segment == 32 ? dot_rows<E, P, 32>
         : segment == 64 ? dot_rows<E, P, 64>
                         : dot_rows<E, P, 128>;
}

using DotRows = decltype(dot_rows_for<Encoding::uint4, Product::int8_pairs>(0));

void gemv(DotRows dot, const MatmulArgs& matmul, const Planes& planes, const QuantizedInput& input,
          Range columns) {
  const int64_t chunk = SegmentScales::kSegments * input.segment;
  SegmentScales scales;
  for (int64_t first = columns.begin; first < columns.end; first += kLanes) {
    const Range rows{first, std::min(first + kLanes, columns.end)};
    CodeRows codes(planes, rows, true);
    ReadAhead ahead{planes.codes, rows.end * planes.row_bytes};
    planes.prefetch_scales(rows.shifted(kLanes));
    HWY_ALIGN float totals[kLanes] = {};
    for (int64_t k = 0; k < matmul.k_size; k += chunk) {
      scales.decode(planes, rows, k);
      dot(codes, input, {k, std::min(k + chunk, matmul.k_size)}, scales,
          planes.zero_points != nullptr, ahead, totals);
    }
    std::copy_n(totals, rows.size(), matmul.out + first);
  }
}
