// Integer GEMV: the matmul of one token, computed straight from the stored rows.
//
// It takes `kLanes` adjacent rows at a time. Each row's codes are multiplied by the input as they
// lie. A transposition then sums the lanes of each segment, and leaves one row in each lane.
//
// Short rows are read side by side. Long rows are read one after another, because the memory system
// is fastest in address order.

constexpr int64_t kLongRowBytes = 1024;
/// Shorter segments have too many scales to prefetch at once, so each prefetches its share.
constexpr int64_t kLongSegment = 64;

template <int Count>
HWY_INLINE void load_inputs(const std::byte* values, Words (&inputs)[Count]) {
  SHARDFIT_UNROLLED
  for (int i = 0; i < Count; ++i) inputs[i] = load_words(values + i * kVectorBytes);
}

/// Returns the products of a row's codes in `Vectors` vectors with the input, as 32-bit sums.
/// If given, `highs` holds the high bytes of the inputs of a single vector.
template <Encoding E, Product P, int Vectors>
HWY_INLINE Words row_products(const uint8_t* codes, const Words* inputs,
                              const Words* highs = nullptr) {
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
    if (highs != nullptr) {
      sums = multiply<P>(parts[0], highs[0]);
      if constexpr (Format::kParts == 2) multiply_add<P>(sums, parts[1], highs[1]);
      sums = hn::ShiftLeft<8>(sums);
    }
    SHARDFIT_UNROLLED
    for (int i = 0; i < Format::kParts; ++i) {
      if (v == 0 && i == 0 && highs == nullptr) {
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
  return multiply_high_bytes<P>(parts[0], hn::Set(d, info.outlier_high));
}

/// The dot products of `kLanes` rows in each segment, without the offsets and the outliers.
struct SegmentSums {
  HWY_ALIGN int32_t sums[SegmentScales::kSegments][kLanes];
  HWY_ALIGN int32_t outlier_words[SegmentScales::kSegments][kLanes];  ///< See `outlier_products`.
};

HWY_NOINLINE void transpose_square(int32_t (*square)[kLanes]) {
  Words lines[kLanes];
  transpose_words([&](int row) HWY_ATTR { return load_words(square[row]); }, lines);
  SHARDFIT_UNROLLED
  for (int i = 0; i < kLanes; ++i) store_words(lines[i], square[i]);
}

/// Multiplies one row after another. The segments are whole blocks.
template <Encoding E, Product P>
HWY_NOINLINE void multiply_long_rows(const uint8_t* codes, int64_t row_bytes,
                                     const std::byte* values, const SegmentInfo* infos,
                                     int64_t blocks, SegmentSums& found) {
  using Format = Codes<E, P>;
  constexpr int kVectors = kBlockColumns / Format::kColumns;
  constexpr int64_t kBlockBytes = kVectors * Format::kBytes;
  constexpr int64_t kReadAheadBytes = 6144;
  constexpr bool kHasOutliers = has_outliers(P, kBlockColumns);
  int32_t outlier_bytes[SegmentScales::kSegments];
  for (int64_t s = 0; kHasOutliers && s < blocks; ++s) {
    outlier_bytes[s] = infos[s].outlier_column * bits_of(E) / 8;
  }

  // Each run of `kLanes` blocks fills a square of `found`, with one block in each lane.
  for (int row = 0; row < kLanes; ++row, codes += row_bytes) {
    for (int64_t first = 0; first < blocks; first += kLanes) {
      const uint8_t* run = codes + first * kBlockBytes;
      const std::byte* run_values = values + first * kBlockColumns * value_bytes(P);
      int32_t* words = found.outlier_words[first + row];
      Words sums;
      transpose_words<kLanes>(
          [&](int i) HWY_ATTR SHARDFIT_INLINE {
            if (HWY_UNLIKELY(first + i >= blocks)) return hn::Zero(Ints());
            const uint8_t* block = run + i * kBlockBytes;
            prefetch_bytes<kBlockBytes, Cache::l2>(block, kReadAheadBytes);
            if constexpr (kHasOutliers) {
              words[i] = word_at(block + outlier_bytes[first + i]);
              asm("" : "+m"(words[i]));  // Keeps the copy out of the vector units.
            }
            Words inputs[kVectors * Format::kParts];
            load_inputs(run_values + i * sizeof(inputs), inputs);
            return row_products<E, P, kVectors>(block, inputs);
          },
          &sums);
      store_words(sums, found.sums[first + row]);
    }
  }
  for (int64_t first = 0; first < blocks; first += kLanes) {
    transpose_square(found.sums + first);
    if (kHasOutliers) transpose_square(found.outlier_words + first);
  }
}

/// Whether a vector of codes has so many outliers that it is faster to multiply all of it by their
/// high bytes than to pick their weights out.
template <Encoding E, Product P, int64_t Segment>
constexpr bool kMultipliesHighBytes =
    has_outliers(P, Segment) && P == Product::int8_dot&& Segment < Codes<E, P>::kColumns;

/// Multiplies the rows side by side, and calls `take(segment, sums)` for each segment in order.
template <Encoding E, Product P, int64_t Segment, class Take>
HWY_INLINE void multiply_short_rows(CodeRows& rows, int64_t offset, const std::byte* values,
                                    const SegmentInfo* infos, int64_t segments,
                                    ReadAhead& read_ahead, SegmentSums& found, const Take& take) {
  using Format = Codes<E, P>;
  // A step is one segment, or one vector if that is longer.
  constexpr int64_t kStep = std::max(Segment, Format::kColumns);
  constexpr int kVectors = kStep / Format::kColumns;
  constexpr int kSegments = kStep / Segment;
  constexpr bool kHasHighs = kMultipliesHighBytes<E, P, Segment>;
  constexpr int kOutliers = has_outliers(P, Segment) && !kHasHighs ? kSegments : 0;
  constexpr int64_t kStepBytes = kVectors * Format::kBytes;
  constexpr int64_t kReach = kStepBytes + std::max<int64_t>(kVectorBytes - Format::kBytes, 4);
  static_assert(kReach <= CodeRows::kMaxReach);

  // These are laid out like the input. They are zero except at the outliers.
  HWY_ALIGN std::byte high_bytes[kHasHighs ? SegmentScales::kSegments * Segment : 1];
  if constexpr (kHasHighs) {
    std::memset(high_bytes, 0, round_up(segments, kSegments) * Segment);
    for (uint64_t s = 0; s < static_cast<uint64_t>(segments); ++s) {
      const uint64_t column = s % kSegments * Segment + infos[s].outlier_column;
      high_bytes[s / kSegments * kStep + column % Format::kParts * kVectorBytes +
                 column / Format::kParts] = std::byte{infos[s].outlier_high};
    }
  }

  ReadAhead ahead = read_ahead;
  for (int64_t s = 0; s < segments;
       s += kSegments, offset += kStepBytes, values += kStep * value_bytes(P)) {
    int64_t stride = 0;
    const uint8_t* codes = rows.at(offset, kReach, stride);
    Words inputs[kVectors * Format::kParts];
    load_inputs(values, inputs);
    Words highs[Format::kParts] = {};
    if constexpr (kHasHighs) load_inputs(high_bytes + s * Segment, highs);
    int64_t outlier_bytes[kSegments] = {};
    SHARDFIT_UNROLLED
    for (int i = 0; i < kOutliers; ++i) {
      outlier_bytes[i] = (i * Segment + infos[s + i].outlier_column) * bits_of(E) / 8;
    }
    int32_t(*const words)[kLanes] = found.outlier_words + s;

    Words sums[kSegments];
    transpose_words<kLanes / kSegments>(
        [&](int row) HWY_ATTR SHARDFIT_INLINE {
          if (row % 4 == 0) ahead.advance<ceil_div(4 * kStepBytes, kCacheLine)>(4 * kStepBytes);
          SHARDFIT_UNROLLED
          for (int i = 0; i < kOutliers; ++i) {
            words[i][row] = word_at(codes + outlier_bytes[i]);
            asm("" : "+m"(words[i][row]));  // Keeps the copy out of the vector units.
          }
          const Words products =
              row_products<E, P, kVectors>(codes, inputs, kHasHighs ? highs : nullptr);
          codes += stride;
          asm("" : "+r"(codes));  // Stops GCC from holding every row's address on the stack.
          return products;
        },
        sums);
    SHARDFIT_UNROLLED
    for (int i = 0; i < kSegments; ++i) take(s + i, sums[i]);
  }
  read_ahead = ahead;
}

/// Adds the products of `kLanes` rows and a range of K to `totals`.
template <Encoding E, Product P, int64_t Segment>
HWY_NOINLINE void dot_rows(CodeRows& rows, const QuantizedInput& input, Range k_range,
                           const ConvertedScales& converted, bool has_zeros, ReadAhead& read_ahead,
                           float* totals) {
  const SegmentInfo* infos = input.infos + k_range.begin / Segment;
  const std::byte* values = input.values + k_range.begin * value_bytes(P);
  const int64_t offset = k_range.begin * bits_of(E) / 8;
  const int64_t segments = ceil_div(k_range.size(), Segment);
  constexpr bool kPicksOutliers = has_outliers(P, Segment) && !kMultipliesHighBytes<E, P, Segment>;
  SegmentSums found;
  SegmentScales scales;
  Vector total = hn::Load(Floats(), totals);
  const auto add = [&](int64_t s, Words sums) HWY_ATTR SHARDFIT_INLINE {
    sums = hn::Add(sums, hn::Set(Ints(), infos[s].offset));
    if constexpr (kPicksOutliers) {
      sums = hn::Add(sums, outlier_products<E, P>(load_words(found.outlier_words[s]), infos[s]));
    }
    total = add_segment(total, sums, infos[s], hn::Load(Floats(), scales.scales[s]), has_zeros,
                        scales.zeros[s]);
  };

  const int64_t reach = segments * Segment * bits_of(E) / 8 + kVectorBytes;
  // Segments with outliers are added later, because a load stalls if it directly follows smaller
  // stores.
  constexpr bool kAddsLater = kPicksOutliers || Segment >= kLongSegment;
  if (!kAddsLater) converted.transpose_into(scales);
  if (Segment == kBlockColumns && rows.row_bytes() >= kLongRowBytes &&
      rows.can_read(offset + reach)) {
    int64_t stride = 0;
    const uint8_t* codes = rows.at(offset, reach, stride);
    multiply_long_rows<E, P>(codes, stride, values, infos, segments, found);
  } else {
    const int64_t scale_bytes = converted.bytes_per_segment();
    ReadAhead scales_ahead = converted.read_ahead();
    multiply_short_rows<E, P, Segment>(rows, offset, values, infos, segments, read_ahead, found,
                                       [&](int64_t s, Words sums) HWY_ATTR SHARDFIT_INLINE {
                                         if (Segment < kLongSegment)
                                           scales_ahead.advance<1>(scale_bytes);
                                         kAddsLater ? store_words(sums, found.sums[s])
                                                    : add(s, sums);
                                       });
  }
  if constexpr (kAddsLater) {
    converted.transpose_into(scales);
    for (int64_t s = 0; s < segments; ++s) add(s, load_words(found.sums[s]));
  }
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
  for (int64_t first = columns.begin; first < columns.end; first += kLanes) {
    const Range rows{first, std::min(first + kLanes, columns.end)};
    CodeRows codes(planes, rows, true);
    ReadAhead ahead{planes.codes, rows.end * planes.row_bytes};
    if (input.segment >= kLongSegment) planes.prefetch_scales(rows.shifted(2 * kLanes));
    HWY_ALIGN float totals[kLanes] = {};
    for (int64_t k = 0; k < matmul.k_size; k += chunk) {
      dot(codes, input, {k, std::min(k + chunk, matmul.k_size)}, ConvertedScales(planes, rows, k),
          planes.zero_points != nullptr, ahead, totals);
    }
    std::copy_n(totals, rows.size(), matmul.out + first);
  }
}
