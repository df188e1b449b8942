// Integer GEMV: matmuls of a few tokens, computed straight from the stored rows.
//
// Each 32-bit lane sums the products of a few adjacent columns of one quantization group, and is
// then scaled as a float. The input is zero-padded past the end of a row, so the last vectors need
// no masking. A load may run past the last row of codes. That is safe, because at least one cache
// line of scales follows the codes.

/// Gives each lane the scale of its quantization group. One vector of codes spans `Columns`
/// columns.
template <int64_t Columns>
class LaneScales {
 public:
  HWY_INLINE explicit LaneScales(int group_shift)
      : groups_(hn::ShiftRightSame(hn::Mul(hn::Iota(Ints(), 0), hn::Set(Ints(), Columns / kLanes)),
                                   group_shift)) {}

  HWY_INLINE Vector from(const float* scales) const {
    const Floats d;
    if constexpr (Columns > 64) {
      return hn::TableLookupLanes(hn::LoadU(d, scales), hn::IndicesFromVec(d, groups_));
    } else {
      // A vector spans at most four groups here, and a shuffle within 128 bits is cheaper.
      const Ints ints;
      const auto bytes =
          hn::Add(hn::Mul(groups_, hn::Set(ints, 0x04040404)), hn::Set(ints, 0x03020100));
      return hn::BitCast(d,
                         hn::TableLookupBytes(hn::BitCast(ints, hn::LoadDup128(d, scales)), bytes));
    }
  }

 private:
  hn::Vec<Ints> groups_;
};

/// Multiplies one vector of codes by a token's input at `in`, and returns the sum in each lane.
template <int Bits>
HWY_INLINE hn::Vec<Ints> lane_sums(hn::Vec<Ints> evens, hn::Vec<Ints> odds, const std::byte* in) {
  const hn::Vec<Ints> even_in = load_ints(in);
  const hn::Vec<Ints> odd_in = load_ints(in + kVectorBytes);
  if constexpr (Bits == 8) {
    return hn::Add(short_products(evens, even_in), short_products(odds, odd_in));
  } else {
    const auto shorts = hn::Add(byte_products(evens, even_in), byte_products(odds, odd_in));
    return short_products(hn::BitCast(Ints(), shorts),
                          load_ints(in + InputLayout<4>::kMultipliers));
  }
}

/// How many vectors of codes share one scale.
enum class ScaleSpan { partial, one, two };

template <Encoding E, ScaleSpan R, int Tokens, int Streams>
HWY_INLINE void dot_tile(const MatmulArgs& matmul, const Planes& planes,
                         const QuantizedInput& input, int64_t token, const int64_t* columns,
                         const RowScales (&scales)[Streams]) {
  using Layout = InputLayout<bits_of(E)>;
  constexpr int kVectors = R == ScaleSpan::two ? 2 : 1;
  static_assert(kVectors * 8 * 24 * kInt8Max * kInt16Max < 0x1p31);
  const Floats d;
  const int shift = input.group_shift;
  RegisterTile<Tokens, Streams> tile;
  tile.clear();
  const uint8_t* rows[Streams];
  const float* row_scales[Streams];
  SHARDFIT_UNROLLED
  for (int s = 0; s < Streams; ++s) {
    rows[s] = planes.codes + columns[s] * planes.row_bytes;
    row_scales[s] = scales[s].scales();
  }

  const LaneScales<Layout::kColumns> lane_scales(R == ScaleSpan::partial ? shift : 31);
  const std::byte* in = input.row(token);
  const int64_t row_bytes = planes.row_bytes;
  const int64_t stride = input.layout.bytes;
  for (int64_t at = 0; at < row_bytes;
       at += kVectors * kVectorBytes, in += kVectors * Layout::kBytes) {
    const int64_t group = at * (8 / bits_of(E)) >> shift;
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) {
      prefetch(rows[s], at + kReadAhead);
      hn::Vec<Ints> sums[Tokens];
      SHARDFIT_UNROLLED
      for (int v = 0; v < kVectors; ++v) {
        hn::Vec<Ints> codes = load_ints(rows[s] + at + v * kVectorBytes);
        pin(codes);
        hn::Vec<Ints> evens;
        hn::Vec<Ints> odds;
        split_codes<E>(codes, evens, odds);
        SHARDFIT_UNROLLED
        for (int t = 0; t < Tokens; ++t) {
          const auto some =
              lane_sums<bits_of(E)>(evens, odds, in + t * stride + v * Layout::kBytes);
          sums[t] = v == 0 ? some : hn::Add(sums[t], some);
        }
      }
      const float* first = row_scales[s] + group;
      const Vector scale = R == ScaleSpan::partial ? lane_scales.from(first) : hn::Set(d, *first);
      SHARDFIT_UNROLLED
      for (int t = 0; t < Tokens; ++t) {
        Vector& total = tile.sums[t * Streams + s];
        total = hn::MulAdd(hn::ConvertTo(d, sums[t]), scale, total);
      }
    }
  }

  // Applies the zero points: for each group, subtracts zero * scale * sum(the group's inputs).
  for (int64_t g = 0; g < planes.groups; g += kLanes) {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Tokens * Streams; ++i) {
      const RowScales& row = scales[i % Streams];
      const Vector zero = hn::Mul(hn::LoadU(d, row.scales() + g), hn::LoadU(d, row.zeros() + g));
      tile.sums[i] =
          hn::NegMulAdd(zero, hn::LoadU(d, input.sums(token + i / Streams) + g), tile.sums[i]);
    }
  }
  SHARDFIT_UNROLLED
  for (int i = 0; i < Tokens * Streams; ++i) {
    const int64_t row = token + i / Streams;
    matmul.out[row * matmul.out_stride + columns[i % Streams]] =
        sum_of(d, tile.sums[i]) * input.token_scale(row);
  }
}

template <Encoding E, ScaleSpan R, int Streams, int MaxTokens>
HWY_NOINLINE void dot_columns(const MatmulArgs matmul, const Planes& planes,
                              const QuantizedInput input, Range columns) {
  RowScales scales[Streams];
  for_each_row_of_streams<Streams>(columns, [&](const int64_t* column) HWY_ATTR {
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) scales[s].move_to(planes, column[s]);
    for (int64_t token = 0; token < matmul.tokens; token += MaxTokens) {
      with_constant<MaxTokens>(matmul.tokens - token, [&](auto tokens) HWY_ATTR {
        dot_tile<E, R, tokens()>(matmul, planes, input, token, column, scales);
      });
    }
  });
}

template <Encoding E>
void gemv(const MatmulArgs& matmul, const Planes& planes, const QuantizedInput& input,
          Range columns) {
  // With 8-bit weights the quantized input is larger, so more weight rows share each input load.
  constexpr int kRows = bits_of(E) == 8 ? 3 : 2;
  constexpr int kTokens = bits_of(E) == 8 ? 3 : 4;
  const auto multiply = [&](auto scale_span) HWY_ATTR {
    matmul.tokens == 1
        ? dot_columns<E, scale_span(), kStreams, 1>(matmul, planes, input, columns)
        : dot_columns<E, scale_span(), kRows, kTokens>(matmul, planes, input, columns);
  };
  const int64_t group = int64_t{1} << input.group_shift;
  constexpr int64_t kColumns = InputLayout<bits_of(E)>::kColumns;
  // A load must end less than a cache line past the end of a row.
  if constexpr (2 * kVectorBytes <= kCacheLine && E != Encoding::e2m1) {
    if (group > kColumns) return multiply(std::integral_constant<ScaleSpan, ScaleSpan::two>());
  }
  group < kColumns ? multiply(std::integral_constant<ScaleSpan, ScaleSpan::partial>())
                   : multiply(std::integral_constant<ScaleSpan, ScaleSpan::one>());
}
