// Code shared by all matmul kernels.
//
// Weights are not repacked, so loading is a plain read. A streamed weight also runs as fast as a
// resident one. "Tokens" are the rows of the input (M). "Columns" are the columns of the output
// (N), one per weight row. K is the dimension that is summed over.

/// The sizes of one matmul, and pointers to its first token and column.
struct MatmulArgs {
  MatmulArgs(const op::Linear& linear, const WorkerContext& ctx)
      : in(linear.weight.matrix.scaling.act_order
               ? reinterpret_cast<const float*>(ctx.staged)
               : host_row(linear.in, ctx.call.launch.first_input_row(linear))),
        out(host_row(linear.out, 0) + linear.first_column),
        tokens(ctx.call.rows(linear.out)),
        columns(linear.weight.matrix.rows),
        k_size(linear.weight.matrix.columns),
        out_stride(linear.out.width) {}

  /// The input, in the weight's stored column order. Unused if the input is quantized.
  const float* in;
  float* out;
  int64_t tokens;
  int64_t columns;
  int64_t k_size;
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
    const auto activated =
        epilogue == Epilogue::silu_gate ? times_sigmoid(d, gate, gate) : gelu(d, gate);
    hn::StoreU(hn::Mul(activated, hn::LoadU(d, in + i)), d, out + i);
  });
}

/// `out` points at the first of the columns.
inline void add_bias(const Weight& bias, Range columns, float* out) {
  with_stored(bias, [&](const auto* stored) HWY_ATTR {
    for_each_vector(columns.size(), [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, out + i), upcast(d, stored + columns.begin + i)), d, out + i);
    });
  });
}

/// Applies the bias and the epilogue while the sums are still in the CPU cache.
void apply_bias_and_epilogue(const op::Linear& linear, Range tokens, Range columns) {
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

/// Prefetch distance for a stream of codes, in bytes. With arithmetic between the loads, the
/// hardware prefetcher does not run far enough ahead.
constexpr int64_t kReadAhead = 512;

/// Returns this worker's output columns in a GEMV. They are split at cache lines of the output, to
/// avoid false sharing.
inline Range worker_columns(const MatmulArgs& matmul, const WorkerContext& ctx) {
  if (ctx.columns) return *ctx.columns;
  return ctx.worker.share(matmul.columns, kCacheLine / sizeof(float));
}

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
