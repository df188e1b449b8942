// Products of many tokens, which are bound by arithmetic. A worker decodes a panel of weights to
// floats, transposed so that a vector spans output columns, and runs every token against it.

constexpr int kTileTokens = 6;
// With the vectors of weights and a broadcast input, a tile fills 16 or 32 registers.
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kMostDepth = kPanelFloats / kWidestTile;
// A panel narrower than this reads its input too often.
constexpr int64_t kLeastTiles = 2;
static_assert(kTileColumns <= kWidestTile);

/// Four floats from every fourth row, one row in each 128-bit block.
template <class D, typename Stored>
HWY_INLINE hn::Vec<D> load_blocks(D d, const Stored* first, int64_t row_stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return widen(d, first);
  } else {
    const hn::Half<D> half;
    const Stored* upper = first + hn::MaxLanes(half) * row_stride;
    return hn::Combine(d, load_blocks(half, upper, row_stride),
                       load_blocks(half, first, row_stride));
  }
}

/// Four neighbouring elements of `kLanes` rows, as four vectors with a row in each lane.
template <typename Stored>
HWY_INLINE void load_transposed(const Stored* first, int64_t row_stride, Vector (&result)[4]) {
  const Floats d;
  const hn::Repartition<uint64_t, Floats> pairs;
  Vector rows[4];
  SHARDFIT_UNROLLED
  for (int i = 0; i < 4; ++i) rows[i] = load_blocks(d, first + i * row_stride, row_stride);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, rows[0], rows[1]));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, rows[2], rows[3]));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[0], rows[1]));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[2], rows[3]));
  result[0] = hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23));
  result[1] = hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23));
  result[2] = hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23));
  result[3] = hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23));
}

/// Runs through the `kLanes` rows after those being decoded, one after another: memory serves that
/// order far better than the side-by-side order in which they will be read.
class RowPrefetcher {
 public:
  RowPrefetcher(const void* rows, int64_t row_bytes, int64_t used_bytes)
      : rows_(rows), row_bytes_(row_bytes), used_bytes_(used_bytes), row_(kLanes * row_bytes) {}

  HWY_INLINE void advance(int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kCacheLine) {
      prefetch(rows_, row_ + at_);
      at_ += kCacheLine;
      if (at_ < used_bytes_) continue;
      at_ = 0;
      row_ += row_bytes_;
    }
  }

 private:
  const void* rows_;
  int64_t row_bytes_;
  int64_t used_bytes_;
  int64_t row_;
  int64_t at_ = 0;
};

/// Decodes a leading part of `kLanes` rows into one vector of each line of a tile. Returns its
/// depth.
template <typename Stored>
HWY_INLINE int64_t decode_vectors(const Stored* rows, int64_t row_stride, int64_t depth,
                                  float* tile) {
  const Floats d;
  Vector lines[4];
  int64_t k = 0;
  if constexpr (std::is_same_v<Stored, Bf16>) {
    // Two bf16 move as one float, which halves the shuffles; a shift and a mask then part them.
    if (row_stride % 2 == 0) {
      const hn::RebindToUnsigned<Floats> bits;
      RowPrefetcher next_rows(rows, row_stride * sizeof(Bf16), depth * sizeof(Bf16));
      for (; k + 8 <= depth; k += 8) {
        next_rows.advance(kLanes * 8 * sizeof(Bf16));
        load_transposed(reinterpret_cast<const float*>(rows + k), row_stride / 2, lines);
        SHARDFIT_UNROLLED
        for (int i = 0; i < 4; ++i) {
          const auto both = hn::BitCast(bits, lines[i]);
          float* line = tile + (k + 2 * i) * kTileColumns;
          hn::Store(hn::BitCast(d, hn::ShiftLeft<16>(both)), d, line);
          hn::Store(hn::BitCast(d, hn::And(both, hn::Set(bits, 0xffff0000U))), d,
                    line + kTileColumns);
        }
      }
    }
  }
  for (; k + 4 <= depth; k += 4) {
    load_transposed(rows + k, row_stride, lines);
    SHARDFIT_UNROLLED
    for (int i = 0; i < 4; ++i) hn::Store(lines[i], d, tile + (k + i) * kTileColumns);
  }
  return k;
}

/// Fills the panel with tiles of [depth][kTileColumns], and zeros past the last column.
template <typename Stored>
HWY_NOINLINE void decode_panel(const Product<Stored>& product, Range columns, Range depth,
                               float* panel) {
  for (int64_t at = 0; at < round_up(columns.size(), kTileColumns); at += kLanes) {
    float* tile = panel + at / kTileColumns * kTileColumns * depth.size() + at % kTileColumns;
    const int64_t present = std::clamp<int64_t>(columns.size() - at, 0, kLanes);
    const int64_t first = (columns.begin + at) * product.depth + depth.begin;
    int64_t k = 0;
    if (present == kLanes)
      k = decode_vectors(product.weights + first, product.depth, depth.size(), tile);
    for (; k < depth.size(); ++k) {
      float* line = tile + k * kTileColumns;
      hn::Store(hn::Zero(Floats()), Floats(), line);
      for (int64_t row = 0; row < present; ++row) {
        line[row] =
            hn::GetLane(widen(OneFloat(), product.weights + first + row * product.depth + k));
      }
    }
  }
}

template <int Tokens>
HWY_NOINLINE void multiply_tile(const float* in, int64_t in_stride, const float* weights,
                                int64_t depth, float* out, int64_t out_stride, bool accumulate) {
  RegisterTile<Tokens, kTileVectors> tile;
  accumulate ? tile.load(out, out_stride) : tile.clear();
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) tile.add_outer(in + k, in_stride, weights + k * kTileColumns);
  tile.store(out, out_stride);
}

/// A few tokens against every tile of a panel. Their inputs stay in the first-level cache.
template <int Tokens>
void multiply_strip(const float* in, int64_t in_stride, const float* panel, int64_t depth,
                    int64_t columns, float* out, int64_t out_stride, bool accumulate) {
  int64_t column = 0;
  for (; column + kTileColumns <= columns; column += kTileColumns) {
    multiply_tile<Tokens>(in, in_stride, panel + column * depth, depth, out + column, out_stride,
                          accumulate);
  }
  if (column == columns) return;
  float edge[Tokens][kTileColumns] = {};
  const size_t bytes = (columns - column) * sizeof(float);
  for (int t = 0; accumulate && t < Tokens; ++t)
    std::memcpy(edge[t], out + t * out_stride + column, bytes);
  multiply_tile<Tokens>(in, in_stride, panel + column * depth, depth, edge[0], kTileColumns, true);
  for (int t = 0; t < Tokens; ++t) std::memcpy(out + t * out_stride + column, edge[t], bytes);
}

void prefetch_strip(const float* first, int64_t stride, int64_t width, int64_t strips_ahead) {
  constexpr int64_t kFloatBytes = sizeof(float);
  for (int64_t row = strips_ahead * kTileTokens; row < (strips_ahead + 1) * kTileTokens; ++row) {
    for (int64_t at = 0; at < width; at += kCacheLine / kFloatBytes) {
      prefetch(first, (row * stride + at) * kFloatBytes);
    }
  }
}

template <typename Stored>
void multiply_panel(const op::Linear& linear, const Product<Stored>& product, const float* panel,
                    Range tokens, Range columns, Range depth) {
  const bool is_last = depth.end == product.depth;
  for (int64_t token = tokens.begin; token < tokens.end; token += kTileTokens) {
    const Range strip{token, std::min(token + kTileTokens, tokens.end)};
    const float* in = product.in + token * product.depth + depth.begin;
    float* out = product.out + token * product.out_stride + columns.begin;
    // Rows lie far apart, so the hardware does not see these coming.
    prefetch_strip(out, product.out_stride, columns.size(), depth.begin > 0 ? 1 : 0);
    if (is_last && linear.epilogue != Epilogue::none) {
      prefetch_strip(host_row(linear.other, token) + linear.first_column + columns.begin,
                     product.out_stride, columns.size(), 0);
    }
    with_constant<kTileTokens>(strip.size(), [&](auto count) HWY_ATTR {
      multiply_strip<count()>(in, product.depth, panel, depth.size(), columns.size(), out,
                              product.out_stride, depth.begin > 0);
    });
    if (is_last) finish(linear, strip, columns);
  }
}

template <typename Stored>
void multiply_by_panels(const op::Linear& linear, const Product<Stored>& product,
                        const Team& team) {
  const int64_t workers = team.worker.count();
  const Region& workspace = team.call.regions.workspace;
  const int64_t panel_floats = static_cast<int64_t>(workspace.bytes) / workers / kCacheLine * 16;
  float* panel = host_address<float>(workspace) + team.worker.index() * panel_floats;

  const int64_t depth_step =
      round_up(ceil_div(product.depth, ceil_div(product.depth, kMostDepth)), 16);
  const int64_t tiles = ceil_div(product.columns, kTileColumns);
  const int64_t most_tiles = std::min(panel_floats, kPanelFloats) / (depth_step * kTileColumns);
  // Workers that a narrow weight cannot feed share its tokens.
  const int64_t token_parts =
      std::min(ceil_div(kLeastTiles * workers, tiles), ceil_div(product.tokens, 48));

  // Panels narrow towards the end, so that all workers finish at about the same time.
  Range panel_tiles;
  int64_t panels = 0;
  for (int64_t task = team.claim();; task = team.claim()) {
    for (; panels <= task / token_parts; ++panels) {
      const int64_t left = tiles - panel_tiles.end;
      if (left == 0) return;
      const int64_t width =
          std::min({left, most_tiles, std::max(kLeastTiles, left / (2 * workers))});
      panel_tiles = {panel_tiles.end, panel_tiles.end + width};
    }
    const Range columns{panel_tiles.begin * kTileColumns,
                        std::min(panel_tiles.end * kTileColumns, product.columns)};
    const Range tokens = even_part(product.tokens, kTileTokens, task % token_parts, token_parts);
    for (int64_t start = 0; start < product.depth; start += depth_step) {
      const Range depth{start, std::min(start + depth_step, product.depth)};
      decode_panel(product, columns, depth, panel);
      multiply_panel(linear, product, panel, tokens, columns, depth);
    }
  }
}
