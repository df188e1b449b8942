// The kernels that treat each row alone. Included by kernels.cpp once for each instruction set.

void embed(const op::Embed& embed, const HostCall& call, Range rows) {
  const int64_t width = embed.out.width;
  const auto entry = [&](int64_t row) { return embed.gathered ? row : call.token(row).id; };
  if (is_quantized(embed.table.matrix.encoding)) {
    const Planes table(embed.table);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      dequantize_in_order(table, entry(row), host_row(embed.out, row));
    }
    return;
  }
  with_stored(embed.table, [&](const auto* table) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* stored = table + entry(row) * width;
      float* out = host_row(embed.out, row);
      for_each_vector(
          width, [&](auto d, int64_t i) HWY_ATTR { hn::StoreU(widen(d, stored + i), d, out + i); });
    }
  });
}

float sum_of_squares(const float* values, int64_t count) {
  const Floats d;
  Vector even = hn::Zero(d);
  Vector odd = hn::Zero(d);
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Vector first = hn::LoadU(d, values + i);
    const Vector second = hn::LoadU(d, values + i + kLanes);
    even = hn::MulAdd(first, first, even);
    odd = hn::MulAdd(second, second, odd);
  }
  float sum = sum_of(d, hn::Add(even, odd));
  for (; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

void norm(const op::Norm& norm, const HostCall& /*call*/, Range rows) {
  const int64_t run = norm.weight.matrix.columns;
  with_stored(norm.weight, [&](const auto* weight) HWY_ATTR {
    const float* in = host_row(norm.in, rows.begin);
    float* const end = host_row(norm.out, rows.end);
    for (float* out = host_row(norm.out, rows.begin); out < end; in += run, out += run) {
      const float mean = sum_of_squares(in, run) / static_cast<float>(run);
      const float scale = 1 / std::sqrt(mean + norm.epsilon);
      for_each_vector(run, [&](auto d, int64_t i) HWY_ATTR {
        const auto unit = hn::Mul(hn::LoadU(d, in + i), hn::Set(d, scale));
        hn::StoreU(hn::Mul(unit, widen(d, weight + i)), d, out + i);
      });
    }
  });
}

template <class D>
HWY_INLINE hn::Vec<D> nearest_e4m3(D d, hn::Vec<D> value) {
  // Beside 1.5 * 2^20 times a value's leading bit, a float has room for just three more of its
  // bits.
  const auto leading = hn::And(value, hn::Set(d, std::numeric_limits<float>::infinity()));
  const auto large = hn::Mul(hn::Max(leading, hn::Set(d, 0x1p-6F)), hn::Set(d, 0x1.8p20F));
  return hn::Sub(hn::Add(value, large), large);
}

void round(const op::Round& round, const HostCall& call, Range rows) {
  const bool is_int8 = round.rounding.codes == InputRounding::Codes::int8;
  const int64_t end = rows.end * round.out.width;
  for (int64_t at = rows.begin * round.out.width; at < end;) {
    const Range scope = scope_of(round, call, at);
    const Extremes found = extremes_of(host_row(round.in, 0) + scope.begin, scope.size());
    const RoundingGrid grid = grid_of(round, found.least, found.most);
    const float* in = host_row(round.in, 0) + at;
    float* out = host_row(round.out, 0) + at;
    for_each_vector(std::min(scope.end, end) - at, [&](auto d, int64_t i) HWY_ATTR {
      const auto value = hn::LoadU(d, in + i);
      const auto scale = hn::Set(d, grid.scale);
      const auto zero = hn::Set(d, grid.zero);
      const auto scaled = hn::Clamp(hn::Add(hn::Div(value, scale), zero), hn::Set(d, grid.lowest()),
                                    hn::Set(d, grid.highest()));
      const auto code = is_int8 ? hn::Round(scaled) : nearest_e4m3(d, scaled);
      const auto zero_if_finite = hn::Sub(value, value);
      hn::StoreU(hn::MulAdd(hn::Sub(code, zero), scale, zero_if_finite), d, out + i);
    });
    at = scope.end;
  }
}

void rope(const op::Rope& rope, const HostCall& call, Range rows) {
  const int64_t half = rope.head_dim / 2;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* angles = call.angles(row, rope.head_dim);
    for (int64_t head = 0; head < rope.out.width; head += rope.head_dim) {
      const float* in = host_row(rope.in, row) + head;
      float* out = host_row(rope.out, row) + head;
      for_each_vector(half, [&](auto d, int64_t i) HWY_ATTR {
        const auto cosine = hn::LoadU(d, angles + i);
        const auto sine = hn::LoadU(d, angles + half + i);
        const auto low = hn::LoadU(d, in + i);
        const auto high = hn::LoadU(d, in + half + i);
        hn::StoreU(hn::NegMulAdd(high, sine, hn::Mul(low, cosine)), d, out + i);
        hn::StoreU(hn::MulAdd(low, sine, hn::Mul(high, cosine)), d, out + half + i);
      });
    }
  }
}

void combine(const op::Combine& combine, const HostCall& /*call*/, Range rows) {
  apply_epilogue(combine.epilogue, host_row(combine.other, rows.begin),
                 host_row(combine.in, rows.begin), host_row(combine.out, rows.begin),
                 rows.size() * combine.out.width);
}
