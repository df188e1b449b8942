// Float matmuls of many tokens, computed on dequantized blocks (panels) of the weight.

constexpr int64_t kMaxPanelK = kPanelFloats / kMaxTileRows;

/// Transposes the leading columns of `kLanes` weight rows into a tile, as floats. Each column
/// becomes one vector. Returns the number of columns done.
template <typename Stored>
HWY_INLINE int64_t decode_vectors(const Stored* rows, int64_t row_stride, int64_t k_size,
                                  float* tile) {
  const Floats d;
  Vector lines[4];
  int64_t k = 0;
  if constexpr (std::is_same_v<Stored, Bf16>) {
    // Two bf16 values move as one float, which halves the shuffles. A shift and a mask then
    // separate them.
    if (row_stride % 2 == 0) {
      const hn::RebindToUnsigned<Floats> bits;
      RowPrefetcher next_rows(rows, row_stride * sizeof(Bf16), k_size * sizeof(Bf16));
      for (; k + 8 <= k_size; k += 8) {
        next_rows.advance(kLanes * 8 * sizeof(Bf16));
        load_transposed<float>(rows + k, row_stride * sizeof(Bf16), lines);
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
  for (; k + 4 <= k_size; k += 4) {
    load_transposed<Stored>(rows + k, row_stride * sizeof(Stored), lines);
    SHARDFIT_UNROLLED
    for (int i = 0; i < 4; ++i) hn::Store(lines[i], d, tile + (k + i) * kTileColumns);
  }
  return k;
}

/// Transposes `present` weight rows into a tile, one row per lane. The remaining lanes get zeros.
template <typename Stored>
HWY_NOINLINE void decode_rows(const Stored* rows, int64_t row_stride, int64_t present,
                              int64_t k_size, float* tile) {
  int64_t k = present == kLanes ? decode_vectors(rows, row_stride, k_size, tile) : 0;
  for (; k < k_size; ++k) {
    float* line = tile + k * kTileColumns;
    hn::Store(hn::Zero(Floats()), Floats(), line);
    for (int64_t row = 0; row < present; ++row) {
      line[row] = hn::GetLane(upcast(OneFloat(), rows + row * row_stride + k));
    }
  }
}

/// Dequantizes the rows in pieces that are small enough to stay in the L1 cache.
void decode_quantized_rows(const Planes& planes, Range rows, Range k_range, float* tile) {
  constexpr int64_t kPiece = 512;
  HWY_ALIGN float piece[kLanes][kPiece + 16];
  for (int64_t k = k_range.begin; k < k_range.end; k += kPiece) {
    const Range part{k, std::min(k + kPiece, k_range.end)};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      planes.prefetch_codes(row + kLanes, part);
      dequantize(planes, row, part, piece[row - rows.begin]);
    }
    decode_rows(piece[0], std::ssize(piece[0]), rows.size(), part.size(),
                tile + (k - k_range.begin) * kTileColumns);
  }
}

/// Fills the panel with tiles of shape [K][kTileColumns].
void decode_panel(const Weight& weight, Range columns, Range k_range, float* panel) {
  for (int64_t at = 0; at < round_up(columns.size(), kTileColumns); at += kLanes) {
    float* tile = panel + at / kTileColumns * kTileColumns * k_range.size() + at % kTileColumns;
    const int64_t present = std::clamp<int64_t>(columns.size() - at, 0, kLanes);
    const int64_t first = std::min(columns.begin + at, columns.end - 1);
    if (is_quantized(weight.matrix.encoding)) {
      decode_quantized_rows(Planes(weight), {first, first + present}, k_range, tile);
      continue;
    }
    with_stored(weight, [&](const auto* stored) HWY_ATTR {
      const int64_t stride = weight.matrix.columns;
      decode_rows(stored + first * stride + k_range.begin, stride, present, k_range.size(), tile);
    });
  }
}

template <int Tokens>
HWY_NOINLINE void multiply_tile(const float* in, int64_t in_stride, const float* weights,
                                int64_t k_size, float* out, int64_t out_stride, bool accumulate) {
  RegisterTile<Tokens, kTileVectors> tile;
  accumulate ? tile.load(out, out_stride) : tile.clear();
#pragma GCC unroll 4
  for (int64_t k = 0; k < k_size; ++k)
    tile.add_outer(in + k, in_stride, weights + k * kTileColumns);
  tile.store(out, out_stride);
}

void panel_matmul(const op::Linear& linear, const MatmulArgs& matmul, const WorkerContext& ctx) {
  const std::span<std::byte> memory = worker_panel(ctx);
  auto* panel = reinterpret_cast<float*>(memory.data());
  const int64_t step = k_block_size(matmul.k_size, kMaxPanelK, 16);
  const auto max_tiles =
      static_cast<int64_t>(memory.size() / sizeof(float)) / (step * kTileColumns);
  for_each_panel(matmul, ctx, max_tiles, [&](Range tokens, Range columns) HWY_ATTR {
    for (int64_t start = 0; start < matmul.k_size; start += step) {
      const Range k_range{start, std::min(start + step, matmul.k_size)};
      decode_panel(linear.weight, columns, k_range, panel);
      multiply_panel(linear, matmul, tokens, columns, k_range,
                     [&](auto count, int64_t token, int64_t tile, auto... out) HWY_ATTR {
                       multiply_tile<count()>(
                           matmul.in + token * matmul.k_size + start, matmul.k_size,
                           panel + tile * kTileColumns * k_range.size(), k_range.size(), out...);
                     });
    }
  });
}
