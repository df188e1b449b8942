// Integer matmuls of many tokens. Each 32-bit lane holds a few adjacent weights of one row, as the
// unscaled "numbers" of device/cpu/scales-inl.h. The lane is multiplied by the same columns of a
// token. Products are summed as integers until the scale changes or the sum could overflow. The sum
// is then scaled and added to a float total.

/// Bytes of each row that are transposed at once: four 32-bit words.
constexpr int64_t kRunBytes = 16;
/// This many products of a 16-bit and an 8-bit number fit in 32 bits.
constexpr int64_t kMaxSumLength = 256;
static_assert(kMaxSumLength * kInt16Max * 255 < 0x1p31);
/// The largest K block for 4-bit weights. It is halved for 8-bit weights. Six tokens of this length
/// stay in the L1 cache.
constexpr int64_t kMaxPanelK = 2048;

/// The layout of one tile of decoded weights. The tile consists of lines, each with one 32-bit word
/// for each of `kTileColumns` weight rows. Each quantization group has a line of scales and a line
/// of -zero * scale. After those, each word of codes has one line for its even columns and one for
/// its odd columns.
struct TileLayout {
  TileLayout(Range some, int shift, int bits)
      : k_range(some),
        groups{some.begin >> shift, ((some.end - 1) >> shift) + 1},
        first_whole_group(some.begin == 0 ? 0 : ((some.begin - 1) >> shift) + 1),
        runs(ceil_div(some.size() * bits, kRunBytes * 8)) {}

  int64_t scales(int64_t group) const { return 2 * (group - groups.begin) * kTileColumns; }
  int64_t zeros(int64_t group) const { return scales(group) + kTileColumns; }
  int64_t numbers(int64_t run) const { return scales(groups.end) + 8 * run * kTileColumns; }
  int64_t size() const { return numbers(runs); }

  Range k_range;
  Range groups;
  /// The zero points of the groups before this index were applied by an earlier K block.
  int64_t first_whole_group;
  int64_t runs;
};

/// Fills one vector of each line of a tile from up to `kLanes` rows. The remaining lanes get zeros.
template <Encoding E>
HWY_NOINLINE void decode_rows(const Planes& planes, Range rows, const TileLayout& layout,
                              float* tile) {
  const Floats d;
  for (int64_t g = layout.groups.begin; g < layout.groups.end && rows.size() < kLanes; ++g) {
    hn::Store(hn::Zero(d), d, tile + layout.scales(g));
    hn::Store(hn::Zero(d), d, tile + layout.zeros(g));
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float scales[kMaxPanelK / 16];
    float zeros[kMaxPanelK / 16];
    planes.convert(row, layout.groups, scales, zeros);
    for (int64_t g = 0; g < layout.groups.size(); ++g) {
      tile[layout.scales(layout.groups.begin + g) + row - rows.begin] = scales[g];
      tile[layout.zeros(layout.groups.begin + g) + row - rows.begin] = -zeros[g] * scales[g];
    }
  }

  const int64_t row_bytes = planes.row_bytes;
  const uint8_t* codes =
      planes.codes + rows.begin * row_bytes + layout.k_range.begin * bits_of(E) / 8;
  RowPrefetcher next_rows(codes, row_bytes, layout.runs * kRunBytes);
  float* lines = tile + layout.numbers(0);
  for (int64_t run = 0; run < layout.runs; ++run, codes += kRunBytes) {
    Vector words[4];
    if (HWY_LIKELY(rows.size() == kLanes)) {
      next_rows.advance(kLanes * kRunBytes);
      load_transposed<float>(codes, row_bytes, words);
    } else {
      uint8_t padded[kLanes][kRunBytes] = {};
      for (int64_t row = 0; row < rows.size(); ++row) {
        std::memcpy(padded[row], codes + row * row_bytes, kRunBytes);
      }
      load_transposed<float>(padded, kRunBytes, words);
    }
    SHARDFIT_UNROLLED
    for (int i = 0; i < 4; ++i, lines += 2 * kTileColumns) {
      hn::Vec<Ints> evens;
      hn::Vec<Ints> odds;
      split_codes<E>(hn::BitCast(Ints(), words[i]), evens, odds);
      hn::Store(hn::BitCast(d, evens), d, lines);
      hn::Store(hn::BitCast(d, odds), d, lines + kTileColumns);
    }
  }
}

HWY_INLINE hn::Vec<Ints> broadcast_word(const std::byte* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return hn::Set(Ints(), word);
}

/// Points to the same column in the input row of each of a tile's tokens. The fields are hidden
/// from the compiler, which would otherwise compute every offset before the loop and reload each
/// from the stack.
class TokenRows {
 public:
  HWY_INLINE TokenRows(const std::byte* first, int64_t stride)
      : first_(first), fourth_(first + 3 * stride), stride_(stride) {
    asm("" : "+r"(first_), "+r"(fourth_), "+r"(stride_));
  }

  HWY_INLINE const std::byte* operator[](int token) const {
    return token < 3 ? first_ + token * stride_ : fourth_ + (token - 3) * stride_;
  }

 private:
  const std::byte* first_;
  const std::byte* fourth_;
  int64_t stride_;
};

/// Integer accumulators in registers. They have 16 bits for 4-bit weights, and 32 bits otherwise.
template <int Bits, int Tokens>
struct IntegerTile {
  using Sums = std::conditional_t<Bits == 4, Shorts, Ints>;

  // GCC would compile an implicit constructor without the target's SIMD instructions.
  HWY_INLINE IntegerTile() {}

  HWY_INLINE void clear() {
    SHARDFIT_UNROLLED
    for (int i = 0; i < Tokens * kTileVectors; ++i) {
      sums[i / kTileVectors][i % kTileVectors] = hn::Zero(Sums());
    }
  }

  /// Accumulates the products of `Words` words of each weight row. With `Start`, it overwrites the
  /// sums instead.
  template <int Words, bool Start>
  HWY_INLINE void add(const std::byte* in, int64_t in_stride, const float* lines) {
    const TokenRows rows(in, in_stride);
    SHARDFIT_UNROLLED
    for (int line = 0; line < 2 * Words; ++line) {
      hn::Vec<Ints> numbers[kTileVectors];
      SHARDFIT_UNROLLED
      for (int v = 0; v < kTileVectors; ++v) {
        numbers[v] = load_ints(lines + line * kTileColumns + v * kLanes);
      }
      SHARDFIT_UNROLLED
      for (int t = 0; t < Tokens; ++t) {
        const auto word = broadcast_word(rows[t] + line % 2 * kVectorBytes + line / 2 * 4);
        SHARDFIT_UNROLLED
        for (int v = 0; v < kTileVectors; ++v) {
          hn::Vec<Sums> products;
          if constexpr (Bits == 4) {
            products = byte_products(numbers[v], word);
          } else {
            products = short_products(numbers[v], word);
          }
          if (Start && line == 0) {
            sums[t][v] = products;
          } else {
            add_in_place(sums[t][v], products);
          }
        }
      }
    }
  }

  HWY_INLINE void scale_into(const std::byte* in, int64_t in_stride, const float* scales,
                             float* totals) const {
    const Floats d;
    Vector scale[kTileVectors];
    SHARDFIT_UNROLLED
    for (int v = 0; v < kTileVectors; ++v) scale[v] = hn::Load(d, scales + v * kLanes);
    SHARDFIT_UNROLLED
    for (int t = 0; t < Tokens; ++t) {
      SHARDFIT_UNROLLED
      for (int v = 0; v < kTileVectors; ++v) {
        auto whole = hn::BitCast(Ints(), sums[t][v]);
        if constexpr (Bits == 4) {
          whole = short_products(whole,
                                 broadcast_word(in + t * in_stride + InputLayout<4>::kMultipliers));
        }
        float* total = totals + t * kTileColumns + v * kLanes;
        hn::Store(hn::MulAdd(hn::ConvertTo(d, whole), scale[v], hn::Load(d, total)), d, total);
      }
    }
  }

  hn::Vec<Sums> sums[Tokens][kTileVectors];
};

/// Processes `Words` words of each row per step. For 4-bit weights, the sums of one step fit in 16
/// bits.
template <int Bits, int Words, int Tokens>
HWY_NOINLINE void multiply_tile(const QuantizedInput& input, int64_t token,
                                const TileLayout& layout, const float* tile, float* out,
                                int64_t out_stride, bool accumulate) {
  constexpr int64_t kStep = Words * 32 / Bits;
  const Floats d;
  const int64_t stride = input.layout.bytes;
  const int shift = input.group_shift;

  HWY_ALIGN float totals[Tokens * kTileColumns];
  RegisterTile<Tokens, kTileVectors> zeros;
  zeros.clear();
  for (int64_t g = layout.first_whole_group; g < layout.groups.end; ++g) {
    zeros.add_outer(input.sums(token) + g, stride / 4, tile + layout.zeros(g));
  }
  zeros.store(totals, kTileColumns);
  // The totals must stay in memory, or they take the registers that the integer sums need.
  asm volatile("" : : "r"(totals) : "memory");

  const std::byte* in = input.row(token);
  const float* lines = tile + layout.numbers(0);
  const int64_t length = std::min(kMaxSumLength, int64_t{1} << shift);
  for (int64_t k = layout.k_range.begin; k < layout.k_range.end;) {
    const int64_t first = k;
    IntegerTile<Bits, Tokens> sums;
    if constexpr (Bits == 8) sums.clear();
    const int64_t end = Bits == 8 ? std::min(first + length, layout.k_range.end) : k + kStep;
    do {
      sums.template add<Words, Bits == 4>(in + InputLayout<Bits>::at(k), stride, lines);
      k += kStep, lines += 2 * Words * kTileColumns;
    } while (k < end);
    sums.scale_into(in + InputLayout<Bits>::at(first), stride, tile + layout.scales(first >> shift),
                    totals);
  }

  SHARDFIT_UNROLLED
  for (int t = 0; t < Tokens; ++t) {
    SHARDFIT_UNROLLED
    for (int64_t i = 0; i < kTileColumns; i += kLanes) {
      float* to = out + t * out_stride + i;
      const Vector before = accumulate ? hn::LoadU(d, to) : hn::Zero(d);
      const Vector total = hn::Load(d, totals + t * kTileColumns + i);
      hn::StoreU(hn::MulAdd(total, hn::Set(d, input.token_scale(token + t)), before), d, to);
    }
  }
}

using DecodeRows = void (*)(const Planes&, Range, const TileLayout&, float*);

template <int Bits, int Words>
void panel_matmul(const op::Linear& linear, const MatmulArgs& matmul, const Planes& planes,
                  const QuantizedInput& input, const WorkerContext& ctx, DecodeRows decode) {
  const std::span<std::byte> memory = worker_panel(ctx);
  auto* panel = reinterpret_cast<float*>(memory.data());
  const int64_t step = k_block_size(matmul.k_size, kMaxPanelK * 4 / Bits, kMaxSumLength);
  // A later K block may start inside a group, and so touch one more group than the first block.
  const int64_t tile_floats =
      TileLayout({0, std::min(step, matmul.k_size)}, input.group_shift, Bits).size() +
      2 * kTileColumns;
  const auto max_tiles = static_cast<int64_t>(memory.size() / sizeof(float)) / tile_floats;
  for_each_panel(matmul, ctx, max_tiles, [&](Range tokens, Range columns) HWY_ATTR {
    for (int64_t start = 0; start < matmul.k_size; start += step) {
      const TileLayout layout({start, std::min(start + step, matmul.k_size)}, input.group_shift,
                              Bits);
      for (int64_t at = 0; at < round_up(columns.size(), kTileColumns); at += kLanes) {
        const int64_t first = std::min(columns.begin + at, columns.end);
        decode(planes, {first, std::min(first + kLanes, columns.end)}, layout,
               panel + at / kTileColumns * layout.size() + at % kTileColumns);
      }
      multiply_panel(linear, matmul, tokens, columns, layout.k_range,
                     [&](auto count, int64_t token, int64_t tile, auto... out) HWY_ATTR {
                       multiply_tile<Bits, Words, count()>(input, token, layout,
                                                           panel + tile * layout.size(), out...);
                     });
    }
  });
}

template <Encoding E>
void panel_matmul(const op::Linear& linear, const MatmulArgs& matmul, const Planes& planes,
                  const QuantizedInput& input, const WorkerContext& ctx) {
  if constexpr (bits_of(E) == 8) {
    panel_matmul<8, 2>(linear, matmul, planes, input, ctx, decode_rows<E>);
  } else if (E == Encoding::uint4 && kBlock >> input.group_shift <= 1) {
    static_assert(kBlock / 2 * 15 * kInt8Max <= kInt16Max);
    panel_matmul<4, 4>(linear, matmul, planes, input, ctx, decode_rows<E>);
  } else {
    static_assert(kBlock / 4 * 24 * kInt8Max <= kInt16Max);
    panel_matmul<4, 2>(linear, matmul, planes, input, ctx, decode_rows<E>);
  }
}
