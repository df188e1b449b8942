// Integer GEMV: the matmul of one token, computed straight from the stored rows.
//
// It takes `kLanes` adjacent rows at a time. Each row's codes are multiplied by the input as they
// lie. A transposition then sums the lanes of each segment, and leaves one row in each lane.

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
HWY_INLINE Words outlier_products(const int32_t* words, const SegmentInfo& info) {
  using Format = Codes<E, P>;
  const Ints d;
  Words parts[Format::kParts];
  const Words codes = hn::ShiftRightSame(hn::Load(d, words), info.outlier_column * bits_of(E) % 8);
  Format::split(hn::And(codes, hn::Set(d, (1 << bits_of(E)) - 1)), parts);
  return hn::ShiftLeft<8>(widen<P>(multiply<P>(parts[0], hn::Set(d, info.outlier_high))));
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

  Vector total = hn::Load(Floats(), totals);
  ReadAhead ahead = read_ahead;
  const SegmentInfo* infos = input.infos + k_range.begin / Segment;
  const std::byte* values = input.values + k_range.begin * value_bytes(P);
  int64_t offset = k_range.begin / kStep * kStepBytes;
  for (int64_t s = 0; s * Segment < k_range.size();
       s += kSegments, offset += kStepBytes, values += kStep * value_bytes(P)) {
    int64_t stride = 0;
    const uint8_t* codes = rows.at(offset, kReach, stride);
    Words inputs[kVectors * Format::kParts];
    SHARDFIT_UNROLLED
    for (int i = 0; i < kVectors * Format::kParts; ++i) {
      inputs[i] = load_words(values + i * kVectorBytes);
    }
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
      const SegmentInfo& info = infos[s + i];
      Words dots = hn::Add(sums[i], hn::Set(Ints(), info.offset));
      if constexpr (kHasOutliers) {
        dots = hn::Add(dots, outlier_products<E, P>(outlier_words[i], info));
      }
      total = add_segment(total, dots, info, hn::Load(Floats(), scales.scales[s + i]), has_zeros,
                          scales.zeros[s + i]);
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
    ReadAhead ahead{reinterpret_cast<uintptr_t>(planes.codes) + rows.end * planes.row_bytes};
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
