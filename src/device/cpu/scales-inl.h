// Converts the scales and zero points of quantized weights to floats.
//
// Kernels first convert each code to an unscaled value that is cheap to compute. That value is
// called the code's "number", and weight = (number - zero) * scale. The number of an integer or
// e2m1 code is never negative.

/// Returns the number that stands for zero. An e2m1 number is 2 * value + 12, which is an integer
/// from 0 to 24.
constexpr float zero_of(Encoding encoding) {
  if (encoding == Encoding::e4m3) return 0;
  return encoding == Encoding::e2m1 ? 12 : static_cast<float>(1 << (bits_of(encoding) - 1));
}

/// Returns the factor that converts (number - zero) to the code's real value, before scaling.
constexpr float unit_value(Encoding encoding) {
  return encoding == Encoding::e4m3 ? 256 : encoding == Encoding::e2m1 ? 0.5F : 1;
}

/// Converts e4m3 codes to the bits of f16 values that are 256 times smaller. `KeepsNan` preserves
/// NaN, which costs a fifth of the decode speed. It is set only for scales, because the loader
/// rejects weights with NaN codes.
template <bool KeepsNan, class D>
HWY_INLINE hn::Vec<D> e4m3_as_f16(D d, const uint8_t* codes) {
  const auto bytes = hn::LoadU(hn::Rebind<int8_t, D>(), reinterpret_cast<const int8_t*>(codes));
  const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(d, bytes));
  // Bit 14 holds a copy of the sign. The code below clears that bit. With `KeepsNan`, a carry sets
  // it for a NaN.
  if constexpr (!KeepsNan) return hn::AndNot(hn::Set(d, 0x4000), bits);
  return hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
}

template <class D>
HWY_INLINE hn::Vec<D> upcast_f16(D d, hn::Vec<hn::Rebind<int16_t, D>> bits) {
  const auto values = hn::PromoteTo(d, hn::BitCast(hn::Rebind<F16, D>(), bits));
  if constexpr (HWY_TARGET != HWY_SSE4) return values;
  // Highway's emulation turns a NaN into a large number.
  return hn::Or(values, hn::VecFromMask(d, hn::Gt(hn::Abs(values), hn::Set(d, 65504.0F))));
}

template <class D>
HWY_INLINE hn::Vec<D> upcast_e8m0(D d, const uint8_t* codes) {
  const hn::RebindToSigned<D> ints;
  const auto exponent = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, D>(), codes));
  const auto bits = hn::Max(hn::ShiftLeft<23>(exponent), hn::Set(ints, 1 << 22));
  return hn::BitCast(d, hn::Or(bits, hn::VecFromMask(ints, hn::Eq(exponent, hn::Set(ints, 255)))));
}

/// Pointers to the planes of a quantized weight, computed once per worker.
struct Planes {
  explicit Planes(const Weight& weight)
      : matrix(weight.matrix),
        groups(matrix.groups()),
        row_bytes(static_cast<int64_t>(matrix.row_bytes())),
        codes(host_address<const uint8_t>(weight.region)),
        scales(codes + matrix.offset(Plane::scales)),
        zero_points(matrix.scaling.zero_points ? plane<int8_t>(Plane::zero_points) : nullptr),
        permutation(matrix.scaling.act_order ? plane<int32_t>(Plane::permutation) : nullptr),
        global_scale(matrix.scaling.has_global_scale ? plane<float>(Plane::global_scale)
                                                     : nullptr) {}

  template <typename T>
  const T* plane(Plane which) const {
    return reinterpret_cast<const T*>(codes + matrix.offset(which));
  }

  /// Converts the scales of a range of blocks. A block is the weights that share a scale. Blocks
  /// are numbered in row-major order. With more `rows`, the same range of the following rows of
  /// blocks is appended to `out`. Unless `is_exact`, the global scale is applied as a reciprocal.
  HWY_NOINLINE void convert_scales(Range blocks, float* out, int64_t rows = 1,
                                   bool is_exact = true) const {
    const bool divides = global_scale != nullptr && is_exact;
    const float by = global_scale != nullptr ? *global_scale : 1;
    const float unit = unit_value(matrix.encoding) / (divides ? 1 : by);
    const auto each = [&](auto* stored, const auto& load) HWY_ATTR {
      for (int64_t row = 0; row < rows; ++row, stored += groups, out += blocks.size()) {
        for_each_vector(blocks.size(), [=](auto d, int64_t i) HWY_ATTR SHARDFIT_INLINE {
          auto value = load(d, stored + blocks.begin + i);
          if (divides) value = hn::Div(value, hn::Set(d, by));
          hn::StoreU(hn::Mul(value, hn::Set(d, unit)), d, out + i);
        });
      }
    };
    const auto plain = [](auto d, const auto* stored) HWY_ATTR { return upcast(d, stored); };
    switch (matrix.scaling.type) {
      case ScaleType::f32:
        return each(reinterpret_cast<const float*>(scales), plain);
      case ScaleType::f16:
        return each(reinterpret_cast<const F16*>(scales), plain);
      case ScaleType::bf16:
        return each(reinterpret_cast<const Bf16*>(scales), plain);
      case ScaleType::e4m3:
        return each(scales, [](auto d, const uint8_t* stored) HWY_ATTR {
          const auto bits = e4m3_as_f16<true>(hn::Rebind<int16_t, decltype(d)>(), stored);
          return hn::Mul(upcast_f16(d, bits), hn::Set(d, unit_value(Encoding::e4m3)));
        });
      case ScaleType::e8m0:
        return each(scales,
                    [](auto d, const uint8_t* stored) HWY_ATTR { return upcast_e8m0(d, stored); });
    }
  }

  /// Converts the zero points of a range of blocks to numbers, and adds `middle` to each.
  void convert_zeros(Range blocks, float* out, float middle) const {
    const float step = 1 / unit_value(matrix.encoding);
    for_each_vector(blocks.size(), [&](auto d, int64_t i) HWY_ATTR {
      const auto point =
          zero_points != nullptr ? upcast(d, zero_points + blocks.begin + i) : hn::Zero(d);
      hn::StoreU(hn::MulAdd(point, hn::Set(d, step), hn::Set(d, middle)), d, out + i);
    });
  }

  /// Converts the scales and zeros of some groups of one row.
  void convert(int64_t row, Range some, float* scale, float* zero) const {
    const int64_t first = matrix.block_of(row) * groups;
    convert_scales({first + some.begin, first + some.end}, scale);
    convert_zeros({first + some.begin, first + some.end}, zero, zero_of(matrix.encoding));
  }

  void prefetch_blocks(Range blocks) const {
    const auto each = static_cast<int64_t>(bytes_of(matrix.scaling.type));
    prefetch(scales, Range{blocks.begin * each, blocks.end * each + kCacheLine});
    if (zero_points != nullptr) prefetch(zero_points, Range{blocks.begin, blocks.end + kCacheLine});
  }

  void prefetch_scales(Range rows) const {
    if (matrix.scaling.block_rows == 1) prefetch_blocks(rows.scaled(groups));
  }

  void prefetch_codes(int64_t row, Range columns) const {
    const int bits = bits_of(matrix.encoding);
    const int64_t first = row * row_bytes;
    prefetch(codes, Range{first + columns.begin * bits / 8, first + columns.end * bits / 8});
  }

  const Matrix& matrix;
  int64_t groups;
  int64_t row_bytes;
  const uint8_t* codes;
  const uint8_t* scales;
  // These are null if the weight lacks the plane.
  const int8_t* zero_points;
  const int32_t* permutation;
  const float* global_scale;
};

/// Returns the numbers of e2m1 codes, given one code per byte. A byte with its top bit set gives
/// zero.
template <class D>
HWY_INLINE hn::Vec<D> e2m1_numbers(D d, hn::Vec<D> codes) {
  alignas(16) static constexpr uint8_t kNumbers[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(
      d, hn::TableLookupBytesOr0(hn::LoadDup128(bytes, kNumbers), hn::BitCast(bytes, codes)));
}

/// Calls `body` with the encoding as a compile-time constant. It must be one of those listed.
template <Encoding First, Encoding... Rest, class Body>
HWY_INLINE void with_encoding(Encoding encoding, const Body& body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (encoding != First) return with_encoding<Rest...>(encoding, body);
  }
  body(std::integral_constant<Encoding, First>());
}
