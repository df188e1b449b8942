// Products of a few tokens, which are bound by memory: dot products straight from the weights.

/// How far the prefetch runs ahead of the rows in use, in bytes.
constexpr int64_t kPrefetchDistance = 2048;

/// The dot products of `Columns` neighbouring weight rows with `Tokens` tokens.
template <int Columns, int Tokens, typename Stored>
HWY_INLINE void dot_tile(const Product<Stored>& product, int64_t token, int64_t column,
                         int64_t column_end) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(Stored);
  const Floats d;
  const int64_t depth = product.depth;
  const float* in = product.in + token * depth;
  // Past the last row, the tile repeats it.
  const Stored* rows[Columns];
  SHARDFIT_UNROLLED
  for (int c = 0; c < Columns; ++c) {
    rows[c] = product.weights + std::min<int64_t>(column + c, column_end - 1) * depth;
  }
  // The rows are read side by side, but memory sees one sequential stream, which it serves best.
  uintptr_t ahead =
      reinterpret_cast<uintptr_t>(rows[0]) + Columns * depth * sizeof(Stored) + kPrefetchDistance;

  RegisterTile<Tokens, Columns> tile;
  tile.clear();
  int64_t k = 0;
  for (; k + kPerLine <= depth; k += kPerLine) {
    SHARDFIT_UNROLLED
    for (int c = 0; c < Columns; ++c, ahead += kCacheLine) prefetch(ahead);
    SHARDFIT_UNROLLED
    for (int64_t part = 0; part < kPerLine; part += kLanes) {
      Vector weights[Columns];
      SHARDFIT_UNROLLED
      for (int c = 0; c < Columns; ++c) weights[c] = widen(d, rows[c] + k + part);
      SHARDFIT_UNROLLED
      for (int i = 0; i < Tokens * Columns; ++i) {
        const Vector values = hn::LoadU(d, in + i / Columns * depth + k + part);
        tile.sums[i] = hn::MulAdd(weights[i % Columns], values, tile.sums[i]);
      }
    }
  }

  float sums[Tokens * Columns];
  SHARDFIT_UNROLLED
  for (int i = 0; i < Tokens * Columns; ++i) sums[i] = sum_of(d, tile.sums[i]);
  for (int c = 0; c < std::min<int64_t>(Columns, column_end - column); ++c) {
    for (int t = 0; t < Tokens; ++t) {
      float sum = sums[t * Columns + c];
      for (int64_t rest = k; rest < depth; ++rest) {
        sum += hn::GetLane(widen(OneFloat(), rows[c] + rest)) * in[t * depth + rest];
      }
      product.out[(token + t) * product.out_stride + column + c] = sum;
    }
  }
}

template <typename Stored>
HWY_NOINLINE void dot_columns(const Product<Stored> product, Range columns) {
  if (product.tokens == 1) {
    for (int64_t column = columns.begin; column < columns.end; column += 4) {
      dot_tile<4, 1>(product, 0, column, columns.end);
    }
    return;
  }
  // Three rows by four tokens, with the three rows and one input, fill AVX2's sixteen registers.
  for (int64_t column = columns.begin; column < columns.end; column += 3) {
    for (int64_t token = 0; token < product.tokens; token += 4) {
      with_constant<4>(product.tokens - token, [&](auto tokens) HWY_ATTR {
        dot_tile<3, tokens()>(product, token, column, columns.end);
      });
    }
  }
}

template <typename Stored>
void multiply_directly(const op::Linear& linear, const Product<Stored>& product, const Team& team) {
  // Cut at cache lines of the output, so that no two workers write to one.
  const Range columns = team.worker.share(product.columns, kCacheLine / sizeof(float));
  dot_columns(product, columns);
  finish(linear, {0, product.tokens}, columns);
}

uint32_t scan(std::span<const std::byte> memory) {
  const hn::ScalableTag<uint32_t> d;
  auto mixed = hn::Zero(d);
  for (size_t at = 0; at + kCacheLine <= memory.size(); at += kCacheLine) {
    prefetch(reinterpret_cast<uintptr_t>(&memory[at]) + kPrefetchDistance);
    mixed = hn::Xor(mixed, hn::LoadU(d, reinterpret_cast<const uint32_t*>(&memory[at])));
  }
  return hn::GetLane(mixed);
}
