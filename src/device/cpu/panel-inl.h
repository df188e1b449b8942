// Code shared by the float and integer matmuls of many tokens. These are compute-bound, so a worker
// dequantizes a cache-sized block of weights (a panel) once, and multiplies every token by it. The
// panel is transposed, so that a vector spans output columns.

constexpr int kTileTokens = 6;
// A tile, its weight vectors and one broadcast input fit in the 16 or 32 vector registers.
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
// A panel narrower than this reads its input too often.
constexpr int64_t kMinTiles = 2;
static_assert(kTileColumns <= kMaxTileRows);

/// Loads four floats from every fourth row, with one row in each 128-bit block.
template <class D, typename Stored>
HWY_INLINE hn::Vec<D> load_blocks(D d, const uint8_t* first, int64_t row_bytes) {
  if constexpr (hn::MaxLanes(D()) > 4) {
    const hn::Half<D> half;
    const uint8_t* upper = first + hn::MaxLanes(half) * row_bytes;
    return hn::Combine(d, load_blocks<decltype(half), Stored>(half, upper, row_bytes),
                       load_blocks<decltype(half), Stored>(half, first, row_bytes));
  } else if constexpr (std::is_same_v<Stored, float>) {
    return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), first));
  } else {
    return upcast(d, reinterpret_cast<const Stored*>(first));
  }
}

/// Loads four consecutive elements of `kLanes` rows as four vectors, with one row in each lane.
template <typename Stored>
HWY_INLINE void load_transposed(const void* first, int64_t row_bytes, Vector (&result)[4]) {
  const Floats d;
  const hn::Repartition<uint64_t, Floats> pairs;
  Vector rows[4];
  SHARDFIT_UNROLLED
  for (int i = 0; i < 4; ++i) {
    rows[i] = load_blocks<Floats, Stored>(d, static_cast<const uint8_t*>(first) + i * row_bytes,
                                          row_bytes);
  }
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, rows[0], rows[1]));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, rows[2], rows[3]));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[0], rows[1]));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, rows[2], rows[3]));
  result[0] = hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23));
  result[1] = hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23));
  result[2] = hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23));
  result[3] = hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23));
}

/// Prefetches the next `kLanes` rows while the current ones are decoded. Decoding reads the rows
/// interleaved. This prefetches them one after another, which is much faster for the memory system.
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

inline std::span<std::byte> worker_panel(const WorkerContext& ctx) {
  const Region& workspace = ctx.call.regions.workspace;
  const uint64_t each = workspace.bytes / ctx.worker.count() / kCacheLine * kCacheLine;
  return {host_address(workspace) + ctx.worker.index() * each,
          std::min(each, kPanelFloats * sizeof(float))};
}

/// Splits K into equal blocks of at most `most`, and returns their length rounded up to `multiple`.
constexpr int64_t k_block_size(int64_t k_size, int64_t most, int64_t multiple) {
  return round_up(ceil_div(k_size, ceil_div(k_size, most)), multiple);
}

/// Calls `body(tokens, columns)` for each panel that this worker claims.
template <class Body>
HWY_INLINE void for_each_panel(const MatmulArgs& matmul, const WorkerContext& ctx,
                               int64_t max_tiles, const Body& body) {
  const int64_t workers = ctx.worker.count();
  const Range all = ctx.columns.value_or(Range{0, matmul.columns});
  const int64_t tiles = ceil_div(all.size(), kTileColumns);
  // If the weight is too narrow to occupy all workers, they split the tokens too.
  const int64_t token_parts =
      ctx.columns ? 1 : std::min(ceil_div(kMinTiles * workers, tiles), ceil_div(matmul.tokens, 48));

  // Later panels are narrower, so that all workers finish at about the same time.
  const int64_t shares = ctx.columns ? 1 : 2 * workers;
  Range panel_tiles;
  int64_t panels = 0;
  for (int64_t task = ctx.claim();; task = ctx.claim()) {
    for (; panels <= task / token_parts; ++panels) {
      const int64_t left = tiles - panel_tiles.end;
      if (left == 0) return;
      const int64_t width = std::min({left, max_tiles, std::max(kMinTiles, left / shares)});
      panel_tiles = {panel_tiles.end, panel_tiles.end + width};
    }
    const Range columns{all.begin + panel_tiles.begin * kTileColumns,
                        std::min(all.begin + panel_tiles.end * kTileColumns, all.end)};
    body(even_part(matmul.tokens, kTileTokens, task % token_parts, token_parts), columns);
  }
}

void prefetch_strip(const float* first, int64_t stride, int64_t width, int64_t strips_ahead) {
  constexpr int64_t kFloatBytes = sizeof(float);
  for (int64_t row = strips_ahead * kTileTokens; row < (strips_ahead + 1) * kTileTokens; ++row) {
    for (int64_t at = 0; at < width; at += kCacheLine / kFloatBytes) {
      prefetch(first, (row * stride + at) * kFloatBytes);
    }
  }
}

/// Multiplies a few tokens by every tile of a panel. Their inputs stay in the L1 cache.
template <int Tokens, class Multiply>
HWY_INLINE void multiply_strip(const Multiply& multiply, int64_t token, int64_t columns, float* out,
                               int64_t out_stride, bool accumulate) {
  const std::integral_constant<int, Tokens> count;
  const int64_t whole = columns / kTileColumns;
  for (int64_t tile = 0; tile < whole; ++tile) {
    multiply(count, token, tile, out + tile * kTileColumns, out_stride, accumulate);
  }
  const size_t bytes = columns % kTileColumns * sizeof(float);
  if (bytes == 0) return;
  out += whole * kTileColumns;
  float edge[Tokens][kTileColumns] = {};
  for (int t = 0; accumulate && t < Tokens; ++t) std::memcpy(edge[t], out + t * out_stride, bytes);
  multiply(count, token, whole, edge[0], kTileColumns, true);
  for (int t = 0; t < Tokens; ++t) std::memcpy(out + t * out_stride, edge[t], bytes);
}

/// The callback `multiply(count, first token, tile, out, out_stride, accumulate)` computes one
/// register tile.
template <class Multiply>
void multiply_panel(const op::Linear& linear, const MatmulArgs& matmul, Range tokens, Range columns,
                    Range k_range, const Multiply& multiply) {
  const bool is_last = k_range.end == matmul.k_size;
  for (int64_t token = tokens.begin; token < tokens.end; token += kTileTokens) {
    const Range strip{token, std::min(token + kTileTokens, tokens.end)};
    float* out = matmul.out + token * matmul.out_stride + columns.begin;
    // Output rows are far apart, so the hardware prefetcher does not predict them.
    prefetch_strip(out, matmul.out_stride, columns.size(), k_range.begin > 0 ? 1 : 0);
    if (is_last && linear.epilogue != Epilogue::none) {
      prefetch_strip(host_row(linear.other, token) + linear.first_column + columns.begin,
                     matmul.out_stride, columns.size(), 0);
    }
    with_constant<kTileTokens>(strip.size(), [&](auto count) HWY_ATTR {
      multiply_strip<count()>(multiply, token, columns.size(), out, matmul.out_stride,
                              k_range.begin > 0);
    });
    if (is_last) apply_bias_and_epilogue(linear, strip, columns);
  }
}
