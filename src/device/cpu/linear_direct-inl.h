// Products of a few tokens, which are bound by memory: dot products straight from the weights.
//
// A worker reads a few distant rows side by side and moves each on by one row, so the hardware
// prefetcher sees a few long streams. On Zen 3 that reads twice as fast as neighbouring rows do.

constexpr int kStreams = 4;

template <typename Stored>
HWY_NOINLINE float short_dot(const Stored* weights, const float* in, int64_t count) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += hn::GetLane(widen(OneFloat(), weights + i)) * in[i];
  return sum;
}

/// The dot products of `Streams` weight rows, `spacing` rows apart, with `Tokens` tokens.
template <int Streams, int Tokens, typename Stored>
HWY_INLINE void dot_tile(const Product<Stored>& product, int64_t token, Range columns,
                         int64_t spacing) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(Stored);
  const Floats d;
  const int64_t depth = product.depth;
  const float* in = product.in + token * depth;
  // A stream that has run past the last row repeats it.
  const auto column = [&](int stream) {
    return std::min(columns.begin + stream * spacing, columns.end - 1);
  };
  const Stored* rows[Streams];
  SHARDFIT_UNROLLED
  for (int s = 0; s < Streams; ++s) rows[s] = product.weights + column(s) * depth;

  RegisterTile<Tokens, Streams> tile;
  tile.clear();
  int64_t k = 0;
  for (; k + kPerLine <= depth; k += kPerLine) {
    // With more arithmetic between the loads, the hardware alone does not run far enough ahead.
    if constexpr (Tokens > 1) {
      SHARDFIT_UNROLLED
      for (int s = 0; s < Streams; ++s) prefetch(rows[s] + k, depth * sizeof(Stored));
    }
    SHARDFIT_UNROLLED
    for (int64_t part = 0; part < kPerLine; part += kLanes) {
      Vector weights[Streams];
      SHARDFIT_UNROLLED
      for (int s = 0; s < Streams; ++s) weights[s] = widen(d, rows[s] + k + part);
      SHARDFIT_UNROLLED
      for (int i = 0; i < Tokens * Streams; ++i) {
        const Vector values = hn::LoadU(d, in + i / Streams * depth + k + part);
        tile.sums[i] = hn::MulAdd(weights[i % Streams], values, tile.sums[i]);
      }
    }
  }

  SHARDFIT_UNROLLED
  for (int i = 0; i < Tokens * Streams; ++i) {
    float sum = sum_of(d, tile.sums[i]);
    if (HWY_UNLIKELY(k < depth))
      sum += short_dot(rows[i % Streams] + k, in + i / Streams * depth + k, depth - k);
    product.out[(token + i / Streams) * product.out_stride + column(i % Streams)] = sum;
  }
}

template <typename Stored>
HWY_NOINLINE void dot_columns(const Product<Stored> product, Range columns) {
  if (product.tokens == 1) {
    const int64_t spacing = ceil_div(columns.size(), kStreams);
    for (int64_t first = columns.begin; first < columns.begin + spacing; ++first) {
      dot_tile<kStreams, 1>(product, 0, {first, columns.end}, spacing);
    }
    return;
  }
  // Three rows by four tokens, with the three rows and one input, fill AVX2's sixteen registers.
  const int64_t spacing = ceil_div(columns.size(), 3);
  for (int64_t first = columns.begin; first < columns.begin + spacing; ++first) {
    for (int64_t token = 0; token < product.tokens; token += 4) {
      with_constant<4>(product.tokens - token, [&](auto tokens) HWY_ATTR {
        dot_tile<3, tokens()>(product, token, {first, columns.end}, spacing);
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
  const size_t spacing = memory.size() / kCacheLine / kStreams * kCacheLine;
  for (size_t at = 0; at < spacing; at += kCacheLine) {
    SHARDFIT_UNROLLED
    for (int s = 0; s < kStreams; ++s) {
      const auto* line = reinterpret_cast<const uint32_t*>(&memory[s * spacing + at]);
      mixed = hn::Xor(mixed, hn::LoadU(d, line));
    }
  }
  return hn::GetLane(mixed);
}
