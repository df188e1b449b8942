// Products of a few tokens in integers, straight from the stored rows.
//
// A 32-bit lane sums the products of a few neighbouring columns, all of one group, and is scaled as
// a float. Past the end of a row the input is zero, so the last vector needs no care; past the last
// row, it reads less than the line of scales that follows the codes.

/// Gives each lane the scale of its group, where a vector of codes spans `Columns`.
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
      // There are four at most, and a shuffle within 128 bits is cheaper.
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

/// `ShortGroups` says that a vector of codes spans several groups.
template <Encoding E, bool ShortGroups, int Tokens, int Streams>
HWY_INLINE void dot_tile(const Product& product, const Planes& planes, const RoundedInput& input,
                         int64_t token, const int64_t* columns,
                         const RowScales (&scales)[Streams]) {
  using Layout = Lanes<bits_of(E)>;
  const Floats d;
  const int shift = input.group_shift;
  RegisterTile<Tokens, Streams> tile;
  tile.clear();
  const uint8_t* rows[Streams];
  SHARDFIT_UNROLLED
  for (int s = 0; s < Streams; ++s) rows[s] = planes.codes + columns[s] * planes.row_bytes;

  const LaneScales<Layout::kColumns> lane_scales(ShortGroups ? shift : 31);
  const std::byte* in = input.row(token);
  for (int64_t k = 0, at = 0; k < product.depth;
       k += Layout::kColumns, at += kVectorBytes, in += Layout::kBytes) {
    constexpr int kParts = Layout::kBytes / kVectorBytes;
    hn::Vec<Ints> inputs[Tokens][kParts];
    SHARDFIT_UNROLLED
    for (int i = 0; i < Tokens * kParts; ++i) {
      inputs[i / kParts][i % kParts] =
          load_ints(in + i / kParts * input.layout.bytes + i % kParts * kVectorBytes);
      if constexpr (Tokens == 1) pin(inputs[0][i]);
    }
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) {
      prefetch(rows[s], at + kReadAhead);
      hn::Vec<Ints> codes = load_ints(rows[s] + at);
      pin(codes);
      hn::Vec<Ints> evens;
      hn::Vec<Ints> odds;
      part_codes<E>(codes, evens, odds);
      const float* first = scales[s].scales() + (k >> shift);
      const Vector scale = ShortGroups ? lane_scales.from(first) : hn::Set(d, *first);
      SHARDFIT_UNROLLED
      for (int t = 0; t < Tokens; ++t) {
        hn::Vec<Ints> sums;
        if constexpr (bits_of(E) == 4) {
          const auto shorts =
              hn::Add(byte_products(evens, inputs[t][0]), byte_products(odds, inputs[t][1]));
          sums = short_products(hn::BitCast(Ints(), shorts), inputs[t][2]);
        } else {
          sums = hn::Add(short_products(evens, inputs[t][0]), short_products(odds, inputs[t][1]));
        }
        Vector& total = tile.sums[t * Streams + s];
        total = hn::MulAdd(hn::ConvertTo(d, sums), scale, total);
      }
    }
  }

  // The zeros were left out: each takes its multiple of the input's sum over the group.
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
    product.out[row * product.out_stride + columns[i % Streams]] =
        sum_of(d, tile.sums[i]) * input.unit(row);
  }
}

template <Encoding E, bool ShortGroups, int Streams, int MostTokens>
HWY_NOINLINE void dot_columns(const Product product, const Planes& planes, const RoundedInput input,
                              Range columns) {
  RowScales scales[Streams];
  for_each_row_of_streams<Streams>(columns, [&](const int64_t* column) HWY_ATTR {
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) scales[s].move_to(planes, column[s]);
    for (int64_t token = 0; token < product.tokens; token += MostTokens) {
      with_constant<MostTokens>(product.tokens - token, [&](auto tokens) HWY_ATTR {
        dot_tile<E, ShortGroups, tokens()>(product, planes, input, token, column, scales);
      });
    }
  });
}

template <Encoding E>
void multiply_directly(const Product& product, const Planes& planes, const RoundedInput& input,
                       Range columns) {
  const auto multiply = [&](auto short_groups) HWY_ATTR {
    product.tokens == 1
        ? dot_columns<E, short_groups(), kStreams, 1>(product, planes, input, columns)
        : dot_columns<E, short_groups(), 2, 4>(product, planes, input, columns);
  };
  Lanes<bits_of(E)>::kColumns >> input.group_shift > 1 ? multiply(std::true_type())
                                                       : multiply(std::false_type());
}
