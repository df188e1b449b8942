// Runs the ops of `namespace rowwise` on the CPU. The compiler auto-vectorizes their formulas.

struct VectorLanes : HostLanes {
  template <class Visit>
  static void each(int64_t count, const Visit& visit) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) visit(i);
  }

  template <class Term>
  static float sum(int64_t count, const Term& term) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return total;
  }

  template <class Term>
  static float largest(int64_t count, const Term& term) {
    float most = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : most)
    for (int64_t i = 0; i < count; ++i) {
      const float value = term(i);
      most = value > most ? value : most;
    }
    return most;
  }

  /// The same algorithm as `exponential`, in a scalar form that the compiler can vectorize.
  static float exp(float x) {
    const float rounded = x * 1.44269504F + kExponentRounder;
    const float power = rounded - kExponentRounder;
    const float rest = x - power * kLog2[0] - power * kLog2[1];
    float series = kHighestTerm;
    SHARDFIT_UNROLLED
    for (const float term : kExponentialSeries) series = series * rest + term;
    const float result = series * std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) << 23);
    return x < -80 ? 0 : x > 88 ? std::numeric_limits<float>::infinity() : result;
  }
};

template <class RowwiseOp>
HWY_FLATTEN HWY_NOINLINE void compute_rows(const RowwiseOp& typed, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) rowwise::compute<VectorLanes>(typed, row);
}

void run_rowwise(const rowwise::Any& any, Range rows) {
  std::visit([&](const auto& typed) HWY_ATTR { compute_rows(typed, rows); }, any);
}
