// Float GEMV: matmuls of a few tokens. They are memory-bound, so they compute dot products straight
// from the stored weights.

/// Prefetch distance for a stream of codes, in bytes. With arithmetic between the loads, the
/// hardware prefetcher does not run far enough ahead.
constexpr int64_t kReadAhead = 512;

constexpr int kStreams = 4;

/// Splits the weight's rows into `Streams` ranges, and calls `body(rows)` with the next row of each
/// range. The hardware prefetcher then sees a few long streams. On Zen 3 this reads twice as fast
/// as using adjacent rows. A stream that passes the last row repeats that row.
template <int Streams, class Body>
HWY_INLINE void for_each_row_of_streams(Range columns, const Body& body) {
  const int64_t spacing = ceil_div(columns.size(), Streams);
  for (int64_t first = columns.begin; first < columns.begin + spacing; ++first) {
    int64_t rows[Streams];
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) rows[s] = std::min(first + s * spacing, columns.end - 1);
    body(rows);
  }
}

// A tile of 3 rows by 4 tokens, plus 3 weight vectors and 1 input, fills AVX2's 16 registers.
constexpr int kTileRows = 3;
constexpr int kTileInputs = 4;

template <typename Stored>
HWY_NOINLINE float short_dot(const Stored* weights, const float* in, int64_t count) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += hn::GetLane(upcast(OneFloat(), weights + i)) * in[i];
  return sum;
}

/// Calls `take(token, row, sum)` with the dot products of some weight rows and `Tokens` tokens.
template <int Tokens, int Streams, typename Stored, class Take>
HWY_INLINE void dot_tile(const Stored* const (&rows)[Streams], const float* in, int64_t in_stride,
                         int64_t k_size, const Take& take) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(Stored);
  const Floats d;
  RegisterTile<Tokens, Streams> tile;
  tile.clear();
  int64_t k = 0;
  for (; k + kPerLine <= k_size; k += kPerLine) {
    // With more arithmetic between loads, the hardware prefetcher does not run far enough ahead.
    if constexpr (Tokens > 1) {
      SHARDFIT_UNROLLED
      for (int s = 0; s < Streams; ++s) prefetch<Cache::l2>(rows[s] + k, k_size * sizeof(Stored));
    }
    SHARDFIT_UNROLLED
    for (int64_t part = 0; part < kPerLine; part += kLanes) {
      Vector weights[Streams];
      SHARDFIT_UNROLLED
      for (int s = 0; s < Streams; ++s) weights[s] = upcast(d, rows[s] + k + part);
      SHARDFIT_UNROLLED
      for (int i = 0; i < Tokens * Streams; ++i) {
        const Vector values = hn::LoadU(d, in + i / Streams * in_stride + k + part);
        tile.sums[i] = hn::MulAdd(weights[i % Streams], values, tile.sums[i]);
      }
    }
  }

  SHARDFIT_UNROLLED
  for (int i = 0; i < Tokens * Streams; ++i) {
    float sum = sum_of(d, tile.sums[i]);
    if (HWY_UNLIKELY(k < k_size))
      sum += short_dot(rows[i % Streams] + k, in + i / Streams * in_stride + k, k_size - k);
    take(i / Streams, i % Streams, sum);
  }
}

template <int Streams, int MaxTokens, typename Stored>
HWY_NOINLINE void dot_columns(const MatmulArgs matmul, const Stored* weights, Range columns) {
  const int64_t k_size = matmul.k_size;
  for_each_row_of_streams<Streams>(columns, [&](const int64_t* column) HWY_ATTR {
    const Stored* rows[Streams];
    SHARDFIT_UNROLLED
    for (int s = 0; s < Streams; ++s) rows[s] = weights + column[s] * k_size;
    for (int64_t token = 0; token < matmul.tokens; token += MaxTokens) {
      float* out = matmul.out + token * matmul.out_stride;
      with_constant<MaxTokens>(matmul.tokens - token, [&](auto tokens) HWY_ATTR {
        dot_tile<tokens()>(
            rows, matmul.in + token * k_size, k_size, k_size,
            [&](int t, int s, float sum) { out[t * matmul.out_stride + column[s]] = sum; });
      });
    }
  });
}

/// The most scales in one weight row that `RowScales` can hold.
constexpr int64_t kMaxGroups = 2048;

/// Caches the float scales and zeros for a stream of consecutive rows. Short rows are converted
/// many at a time. The arrays are padded, so a whole vector may be loaded starting at any group of
/// a row.
class RowScales {
 public:
  /// The first call may name any row. Later calls may advance by at most one row.
  HWY_INLINE void move_to(const Planes& planes, int64_t row) {
    if (row < block_end_) return;
    block_end_ += planes.matrix.scaling.block_rows;
    at_ += planes.groups;
    if (at_ >= held_) refill(planes, row);
  }

  const float* scales() const { return scales_ + at_; }
  const float* zeros() const { return zeros_ + at_; }

 private:
  static constexpr int64_t kBatch = 256;
  static constexpr int64_t kPadding = 2 * kLanes;

  HWY_NOINLINE void refill(const Planes& planes, int64_t row) {
    const Matrix& matrix = planes.matrix;
    const int64_t block = matrix.block_of(row);
    const int64_t left = matrix.block_of(matrix.rows - 1) + 1 - block;
    block_end_ = (block + 1) * matrix.scaling.block_rows - matrix.scaling.skipped_rows;
    const bool is_first = held_ == 0;
    at_ = 0;
    held_ = std::clamp<int64_t>(kBatch / planes.groups, 1, left) * planes.groups;
    const Range blocks{block * planes.groups, block * planes.groups + held_};
    planes.prefetch_blocks({blocks.end, blocks.end + held_});
    planes.convert_scales(blocks, scales_);
    std::fill_n(scales_ + held_, kPadding, 0.0F);
    if (!is_first && planes.zero_points == nullptr) return;
    planes.convert_zeros(blocks, zeros_, zero_of(matrix.encoding));
    std::fill_n(zeros_ + held_, kPadding, 0.0F);
  }

  int64_t block_end_ = 0;  // The first row that needs other scales.
  int64_t at_ = 0;
  int64_t held_ = 0;
  HWY_ALIGN float scales_[kMaxGroups + kPadding];
  HWY_ALIGN float zeros_[kMaxGroups + kPadding];
};

/// Multiplies one token by quantized rows whose group size is a multiple of `kPair`.
template <Encoding E>
HWY_NOINLINE void dot_groups(const MatmulArgs matmul, const Planes& planes, Range columns) {
  const Narrow d;
  const int64_t group = planes.matrix.scaling.group;
  RowScales scales[kStreams];
  for_each_row_of_streams<kStreams>(columns, [&](const int64_t* column) HWY_ATTR {
    const uint8_t* rows[kStreams];
    RegisterTile<1, kStreams, Narrow> totals;
    totals.clear();
    SHARDFIT_UNROLLED
    for (int s = 0; s < kStreams; ++s) {
      rows[s] = planes.codes + column[s] * planes.row_bytes;
      scales[s].move_to(planes, column[s]);
    }
    for (int64_t g = 0, k = 0; k < matmul.k_size; ++g) {
      RegisterTile<1, kStreams, Narrow> part;
      part.clear();
      for (const int64_t end = std::min(k + group, matmul.k_size); k < end; k += kPair) {
        if (k % 64 == 0) {
          SHARDFIT_UNROLLED
          for (const uint8_t* row : rows) prefetch(row, (k >> 3) * bits_of(E) + kReadAhead);
        }
        SHARDFIT_UNROLLED
        for (int s = 0; s < kStreams; ++s) {
          hn::Vec<Narrow> numbers[2];
          load_numbers<E>(rows[s], k, numbers);
          SHARDFIT_UNROLLED
          for (int i = 0; i < 2; ++i) {
            if constexpr (E != Encoding::e4m3) {
              numbers[i] = hn::Sub(numbers[i], hn::Set(d, scales[s].zeros()[g]));
            }
            const auto in = hn::LoadU(d, matmul.in + k + i * kPair / 2);
            part.sums[s] = hn::MulAdd(numbers[i], in, part.sums[s]);
          }
        }
      }
      SHARDFIT_UNROLLED
      for (int s = 0; s < kStreams; ++s) {
        totals.sums[s] =
            hn::MulAdd(part.sums[s], hn::Set(d, scales[s].scales()[g]), totals.sums[s]);
      }
    }
    SHARDFIT_UNROLLED
    for (int s = 0; s < kStreams; ++s) matmul.out[column[s]] = sum_of(d, totals.sums[s]);
  });
}

/// Handles any quantized layout. Each piece of a row is dequantized once for all tokens.
HWY_NOINLINE void dot_pieces(const MatmulArgs& matmul, const Planes& planes, Range columns) {
  constexpr int64_t kPiece = 1024;
  HWY_ALIGN float pieces[kTileRows][kPiece] = {};
  const float* const rows[] = {pieces[0], pieces[1], pieces[2]};
  for (int64_t first = columns.begin; first < columns.end; first += kTileRows) {
    const int64_t present = std::min<int64_t>(kTileRows, columns.end - first);
    float sums[kMaxGemvRows][kTileRows] = {};
    for (int64_t k = 0; k < matmul.k_size; k += kPiece) {
      const Range k_range{k, std::min(k + kPiece, matmul.k_size)};
      for (int64_t s = 0; s < present; ++s) {
        planes.prefetch_codes(first + s + kTileRows, k_range);
        dequantize(planes, first + s, k_range, pieces[s]);
      }
      for (int64_t token = 0; token < matmul.tokens; token += kTileInputs) {
        with_constant<kTileInputs>(matmul.tokens - token, [&](auto tokens) HWY_ATTR {
          dot_tile<tokens()>(rows, matmul.in + token * matmul.k_size + k, matmul.k_size,
                             k_range.size(),
                             [&](int t, int s, float sum) { sums[token + t][s] += sum; });
        });
      }
    }
    for (int64_t token = 0; token < matmul.tokens; ++token) {
      std::copy_n(sums[token], present, matmul.out + token * matmul.out_stride + first);
    }
  }
}

void dot_quantized(const MatmulArgs& matmul, const Planes& planes, Range columns) {
  const Matrix& matrix = planes.matrix;
  const bool is_regular = matmul.k_size % kPair == 0 && planes.groups <= kMaxGroups &&
                          (planes.groups == 1 || matrix.scaling.group % kPair == 0) &&
                          !(matrix.encoding == Encoding::e4m3 && matrix.scaling.zero_points);
  if (matmul.tokens > 1 || !is_regular) return dot_pieces(matmul, planes, columns);
  with_quantized(matrix.encoding,
                 [&](auto encoding) HWY_ATTR { dot_groups<encoding()>(matmul, planes, columns); });
}

void gemv(const op::Linear& linear, const MatmulArgs& matmul, const WorkerContext& ctx) {
  const Range columns = worker_columns(matmul, ctx);
  if (is_quantized(linear.weight.matrix.encoding)) {
    dot_quantized(matmul, Planes(linear.weight), columns);
  } else {
    with_stored(linear.weight, [&](const auto* weights) HWY_ATTR {
      matmul.tokens == 1 ? dot_columns<kStreams, 1>(matmul, weights, columns)
                         : dot_columns<kTileRows, kTileInputs>(matmul, weights, columns);
    });
  }
  apply_bias_and_epilogue(linear, {0, matmul.tokens}, columns);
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
