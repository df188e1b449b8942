// What all matrix products share.
//
// Weights are used as they are stored, so loading is a plain read and a streamed piece runs as fast
// as a resident one. "Tokens" are the rows of the input; "columns" are those of the output, one for
// each row of the weight; "depth" is what is summed over.

/// One product, with its pointers moved to the first token and column.
struct Product {
  Product(const op::Linear& linear, const Team& team)
      : in(linear.weight.matrix.scaling.reordered
               ? reinterpret_cast<const float*>(team.staged)
               : host_row(linear.in, team.call.launch.first_input_row(linear))),
        out(host_row(linear.out, 0) + linear.first_column),
        tokens(team.call.rows(linear.out)),
        columns(linear.weight.matrix.rows),
        depth(linear.weight.matrix.columns),
        out_stride(linear.out.width) {}

  const float* in;  ///< In the stored order of the weight. Of no use where the input is rounded.
  float* out;
  int64_t tokens;
  int64_t columns;
  int64_t depth;
  int64_t out_stride;
};

/// `in` may be `out`.
inline void apply_epilogue(Epilogue epilogue, const float* other, const float* in, float* out,
                           int64_t count) {
  if (epilogue == Epilogue::add) {
    for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, other + i), hn::LoadU(d, in + i)), d, out + i);
    });
    return;
  }
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto gate = hn::LoadU(d, other + i);
    const auto opened =
        epilogue == Epilogue::silu_gate ? times_sigmoid(d, gate, gate) : gelu(d, gate);
    hn::StoreU(hn::Mul(opened, hn::LoadU(d, in + i)), d, out + i);
  });
}

/// `out` points at the first of the columns.
inline void add_bias(const Weight& bias, Range columns, float* out) {
  with_stored(bias, [&](const auto* stored) HWY_ATTR {
    for_each_vector(columns.size(), [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, out + i), widen(d, stored + columns.begin + i)), d, out + i);
    });
  });
}

/// Applies the bias and the epilogue to sums that are still in the cache.
void finish(const op::Linear& linear, Range tokens, Range columns) {
  const int64_t first = linear.first_column + columns.begin;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    float* out = host_row(linear.out, token) + first;
    if (linear.bias) add_bias(*linear.bias, columns, out);
    if (linear.epilogue != Epilogue::none) {
      apply_epilogue(linear.epilogue, host_row(linear.other, token) + first, out, out,
                     columns.size());
    }
  }
}

/// How far ahead of a stream of codes to prefetch, in bytes. With arithmetic between the loads, the
/// hardware alone does not run far enough ahead.
constexpr int64_t kReadAhead = 512;

/// A worker's columns in a product of a few tokens. They are cut at cache lines of the output, so
/// that no two workers write to one.
inline Range my_columns(const Product& product, const Team& team) {
  if (team.columns) return *team.columns;
  return team.worker.share(product.columns, kCacheLine / sizeof(float));
}

constexpr int kStreams = 4;

/// Calls `body(rows)` with `Streams` distant rows of the weight, and moves each on by one row, so
/// the hardware prefetcher sees a few long streams. On Zen 3 that reads twice as fast as
/// neighbouring rows do. A stream that has run past the last row repeats it.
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
