// The hand-vectorized kernels that process each row independently, such as embedding, norms, RoPE
// and GLU.

/// `out` may be `in`.
template <typename Stored>
void scale_row(const Stored* in, float scale, float* out, int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(upcast(d, in + i), hn::Set(d, scale)), d, out + i);
  });
}

void embed(const op::Embedding& embed, const HostCall& call, Range rows) {
  const int64_t width = embed.out.width;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* out = host_row(embed.out, row);
    const int64_t entry = call.embedding_row(embed, row);
    if (entry < 0) {
      std::fill_n(out, width, 0.0F);
    } else if (is_quantized(embed.weight.matrix.encoding)) {
      dequantize_in_order(Planes(embed.weight), entry, {0, width}, out);
      scale_row(out, embed.scale, out, width);
    } else {
      with_stored(embed.weight, [&](const auto* embedding) HWY_ATTR {
        scale_row(embedding + entry * width, embed.scale, out, width);
      });
    }
  }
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

void subtract_mean(const float* in, float* out, int64_t count) {
  Vector sums = hn::Zero(Floats());
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) sums = hn::Add(sums, hn::LoadU(Floats(), in + i));
  const float mean =
      std::accumulate(in + whole, in + count, sum_of(Floats(), sums)) / static_cast<float>(count);
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Sub(hn::LoadU(d, in + i), hn::Set(d, mean)), d, out + i);
  });
}

void norm(const op::Norm& norm, const HostCall& /*call*/, Range rows) {
  const int64_t norm_size = norm.weight.matrix.columns;
  const NormParams params = norm.params;
  const float offset = params.unit_offset ? 1 : 0;
  with_stored(norm.weight, [&](const auto* weight) HWY_ATTR {
    const float* in = host_row(norm.in, rows.begin);
    float* const end = host_row(norm.out, rows.end);
    for (float* out = host_row(norm.out, rows.begin); out < end;
         in += norm_size, out += norm_size) {
      if (params.is_layer_norm) subtract_mean(in, out, norm_size);
      const float* values = params.is_layer_norm ? out : in;
      const float mean = sum_of_squares(values, norm_size) / static_cast<float>(norm_size);
      const float scale = 1 / std::sqrt(mean + params.epsilon);
      for_each_vector(norm_size, [&](auto d, int64_t i) HWY_ATTR {
        const auto unit = hn::Mul(hn::LoadU(d, values + i), hn::Set(d, scale));
        hn::StoreU(hn::Mul(unit, hn::Add(upcast(d, weight + i), hn::Set(d, offset))), d, out + i);
      });
      if (norm.bias) add_bias(*norm.bias, {0, norm_size}, out);
    }
  });
}

template <class D>
HWY_INLINE hn::Vec<D> nearest_e4m3(D d, hn::Vec<D> value) {
  // `large` is 1.5 * 2^20 times the value's leading power of two. Adding it keeps only three of the
  // value's mantissa bits, which rounds the value to e4m3.
  const auto leading = hn::And(value, hn::Set(d, std::numeric_limits<float>::infinity()));
  const auto large = hn::Mul(hn::Max(leading, hn::Set(d, 0x1p-6F)), hn::Set(d, 0x1.8p20F));
  return hn::Sub(hn::Add(value, large), large);
}

void fake_quant(const op::FakeQuant& fake_quant, const HostCall& call, Range rows) {
  const bool is_int8 = fake_quant.params.codes == ActivationQuant::Codes::int8;
  const int64_t end = rows.end * fake_quant.out.width;
  for (int64_t at = rows.begin * fake_quant.out.width; at < end;) {
    const Range scope = quant_scope_of(fake_quant, call, at);
    const MinMax found = min_max_of(host_row(fake_quant.in, 0) + scope.begin, scope.size());
    const FakeQuantGrid grid = quant_grid_of(fake_quant, found.min, found.max);
    const float* in = host_row(fake_quant.in, 0) + at;
    float* out = host_row(fake_quant.out, 0) + at;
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

void rope(const op::Rope& rope, const HostCall& /*call*/, Range rows) {
  const int64_t half = rope.rotary_dim / 2;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* cos_sin = host_cos_sin(rope, row);
    for (int64_t head = 0; head < rope.out.width; head += rope.head_dim) {
      const float* in = host_row(rope.in, row) + head;
      float* out = host_row(rope.out, row) + head;
      for_each_vector(half, [&](auto d, int64_t i) HWY_ATTR {
        const auto cosine = hn::LoadU(d, cos_sin + i);
        const auto sine = hn::LoadU(d, cos_sin + half + i);
        const auto low = hn::LoadU(d, in + i);
        const auto high = hn::LoadU(d, in + half + i);
        hn::StoreU(hn::NegMulAdd(high, sine, hn::Mul(low, cosine)), d, out + i);
        hn::StoreU(hn::MulAdd(low, sine, hn::Mul(high, cosine)), d, out + half + i);
      });
      std::copy(in + rope.rotary_dim, in + rope.head_dim, out + rope.rotary_dim);
    }
  }
}

void binary(const op::Binary& binary, const HostCall& /*call*/, Range rows) {
  const float* other = host_row(binary.other, rows.begin);
  const float* in = host_row(binary.in, rows.begin);
  float* out = host_row(binary.out, rows.begin);
  for_each_vector(rows.size() * binary.out.width, [&](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, in + i);
    hn::StoreU(with_epilogue(d, binary.epilogue, hn::LoadU(d, other + i), value), d, out + i);
  });
}

void moe_combine(const op::MoeCombine& moe_combine, const HostCall& /*call*/, Range rows) {
  const int64_t width = moe_combine.out.width;
  const int64_t top_k = moe_combine.in.width / width;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const RoutedExpert* routed = host_routed(moe_combine.routed) + row * top_k;
    const float* in = host_row(moe_combine.in, row);
    float* out = host_row(moe_combine.out, row);
    for_each_vector(width, [&](auto d, int64_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t k = 0; k < top_k; ++k) {
        const RoutedExpert& entry = routed[k];
        const auto expert_out = is_remote(entry) ? hn::Zero(d) : hn::LoadU(d, in + k * width + i);
        sum = hn::MulAdd(expert_out, hn::Set(d, entry.weight), sum);
      }
      hn::StoreU(sum, d, out + i);
    });
  }
}

void unary(const op::Unary& unary, Range values) {
  const UnaryOp function = unary.function;
  const float* in = host_row(unary.in, 0) + values.begin;
  float* out = host_row(unary.out, 0) + values.begin;
  if (function.kind == UnaryOp::Kind::scale) {
    return scale_row(in, function.factor, out, values.size());
  }
  for_each_vector(values.size(), [&](auto d, int64_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, in + i);
    const bool is_gelu = function.kind == UnaryOp::Kind::gelu;
    hn::StoreU(is_gelu ? gelu(d, x) : soft_capped(d, x, function.factor), d, out + i);
  });
}

template <class D>
HWY_INLINE hn::Vec<D> gated(D d, const GluParams& gating, hn::Vec<D> gates, hn::Vec<D> ups) {
  // Min and Max would lose a NaN.
  const auto limit = hn::Set(d, gating.limit);
  gates = hn::IfThenElse(hn::Gt(gates, limit), limit, gates);
  ups = hn::IfThenElse(hn::Gt(hn::Abs(ups), limit), hn::CopySignToAbs(limit, ups), ups);
  // In this order of multiplication, a cubic coefficient of zero gives zero for any finite gate.
  const auto slope =
      hn::MulAdd(hn::Mul(gates, hn::Set(d, gating.cubic)), gates, hn::Set(d, gating.slope));
  return hn::Mul(times_sigmoid(d, gates, hn::Mul(gates, slope)),
                 hn::Add(ups, hn::Set(d, gating.shift)));
}

void gate(const GluParams& gating, const float* gates, const float* ups, float* out,
          int64_t count) {
  for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
    constexpr int64_t kStep = hn::MaxLanes(decltype(d)());
    auto first = hn::LoadU(d, ups == nullptr ? gates + 2 * i : gates + i);
    auto second = hn::LoadU(d, ups == nullptr ? gates + 2 * i + kStep : ups + i);
    if constexpr (kStep > 1) {
      if (ups == nullptr) {
        const auto evens = hn::ConcatEven(d, second, first);
        second = hn::ConcatOdd(d, second, first);
        first = evens;
      }
    }
    hn::StoreU(gated(d, gating, first, second), d, out + i);
  });
}
