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

template <class D>
HWY_INLINE hn::Vec<D> with_epilogue(D d, Epilogue epilogue, hn::Vec<D> other, hn::Vec<D> value) {
  if (epilogue == Epilogue::add) return hn::Add(other, value);
  return hn::Mul(epilogue == Epilogue::silu_gate ? times_sigmoid(d, other, other) : gelu(d, other),
                 value);
}

/// `out` points at the first of the columns.
inline void add_bias(const Weight& bias, Range columns, float* out) {
  with_stored(bias, [&](const auto* stored) HWY_ATTR {
    for_each_vector(columns.size(), [&](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, out + i), upcast(d, stored + columns.begin + i)), d, out + i);
    });
  });
}

/// Writes `sums` to part of the output, with the bias and the epilogue applied. `sums` may be that
/// part of the output itself.
HWY_NOINLINE void finish_rows(const op::Linear& linear, Range tokens, Range columns, float* sums,
                              int64_t stride) {
  const int64_t first = linear.first_column + columns.begin;
  const int64_t out_stride = linear.out.width;
  const Epilogue epilogue = linear.epilogue;
  for (int64_t t = 0; linear.bias && t < tokens.size(); ++t) {
    add_bias(*linear.bias, columns, sums + t * stride);
  }
  float* out = host_row(linear.out, tokens.begin) + first;
  if (epilogue == Epilogue::none && sums == out) return;
  const float* other =
      epilogue == Epilogue::none ? out : host_row(linear.other, tokens.begin) + first;
  for (int64_t t = 0; t < tokens.size();
       ++t, sums += stride, out += out_stride, other += out_stride) {
    for_each_vector(columns.size(), [&](auto d, int64_t i) HWY_ATTR SHARDFIT_INLINE {
      auto value = hn::LoadU(d, sums + i);
      if (epilogue != Epilogue::none) {
        value = with_epilogue(d, epilogue, hn::LoadU(d, other + i), value);
      }
      hn::StoreU(value, d, out + i);
    });
  }
}

/// Applies the bias and the epilogue to sums that are already in the output.
inline void apply_bias_and_epilogue(const op::Linear& linear, Range tokens, Range columns) {
  finish_rows(linear, tokens, columns,
              host_row(linear.out, tokens.begin) + linear.first_column + columns.begin,
              linear.out.width);
}

/// Prefetches what `finish_rows` uses. The rows are too far apart for the hardware prefetcher.
inline void prefetch_output(const op::Linear& linear, Range tokens, Range columns) {
  const Range bytes = columns.shifted(linear.first_column).scaled(sizeof(float));
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    prefetch(host_row(linear.out, token), bytes);
    if (linear.epilogue != Epilogue::none) prefetch(host_row(linear.other, token), bytes);
  }
}

/// Returns this worker's output columns in a GEMV. They are split at cache lines of the output, to
/// avoid false sharing.
inline Range worker_columns(const MatmulArgs& matmul, const WorkerContext& ctx) {
  if (ctx.columns) return *ctx.columns;
  return ctx.worker.share(matmul.columns, kCacheLine / sizeof(float));
}
