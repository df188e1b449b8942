// Quantizes the input of a matmul to int8, int16 or bf16.
//
// A token's input is cut into segments of 16 to 128 columns that share one weight scale. For the
// integer products, each segment has its own float scale. Language models have outliers in their
// activations. So in a long int8 segment, the largest value keeps 16 bits, and the second largest
// sets the scale. Its high byte costs one more product for the whole segment.

/// Shorter segments are precise enough without a 16-bit outlier.
constexpr int64_t kMinOutlierSegment = 32;

constexpr bool has_outliers(Product product, int64_t segment) {
  return value_bytes(product) == 1 && segment >= kMinOutlierSegment;
}

/// What the integer kernels need to know about one segment of one token.
struct SegmentInfo {
  float scale;
  float sum;       ///< The sum of the quantized values.
  int32_t offset;  ///< Adding this to a dot product cancels the bias of the weight's codes.
  /// A word of inputs that holds only the outlier's high byte. It replaces word `outlier_line` of
  /// the segment.
  int32_t outlier_word;
  uint8_t outlier_line;
  uint8_t outlier_column;
  uint8_t outlier_high;
};
static_assert(sizeof(SegmentInfo) == kSegmentInfoBytes);

/// The quantized input of all tokens. The values are stored as [block][token][column], and the
/// infos as [segment][token]. So the tokens of a register tile are a constant distance apart.
struct QuantizedInput {
  QuantizedInput(const Matrix& matrix, std::byte* staged, int64_t token_count, Product product)
      : tokens(token_count),
        segment(segment_columns(matrix)),
        block_bytes(kBlockColumns * value_bytes(product)),
        values(staged),
        infos(reinterpret_cast<SegmentInfo*>(block(ceil_div(matrix.columns, kBlockColumns), 0))) {}

  std::byte* block(int64_t index, int64_t token) const {
    return values + (index * tokens + token) * block_bytes;
  }

  int64_t tokens;
  int64_t segment;
  int64_t block_bytes;
  std::byte* values;
  SegmentInfo* infos;
};

/// Returns the indices of the two values of largest magnitude. NaN counts as the largest.
HWY_INLINE std::pair<int32_t, int32_t> two_largest(const float* values, int64_t count,
                                                   bool wants_second) {
  // A key is a magnitude whose lowest bits are replaced by its index.
  constexpr int32_t kIndexBits = kBlockColumns - 1;
  const Ints d;
  Words first = hn::Zero(d);
  Words second = hn::Zero(d);
  Words index = hn::Iota(d, 0);
  for (int64_t i = 0; i < count; i += kLanes, index = hn::Add(index, hn::Set(d, kLanes))) {
    const Words key = hn::OrAnd(index, load_words(values + i), hn::Set(d, INT32_MAX - kIndexBits));
    second = hn::Max(second, hn::Min(first, key));
    first = hn::Max(first, key);
  }
  const Words best = hn::MaxOfLanes(d, first);
  const Words next =
      wants_second ? hn::MaxOfLanes(d, hn::IfThenElse(hn::Eq(first, best), second, first)) : best;
  return {hn::GetLane(best) & kIndexBits, hn::GetLane(next) & kIndexBits};
}

template <typename Value>
HWY_INLINE void quantize_segment(const float* in, int64_t count, const Matrix& matrix,
                                 Product product, Value* out, SegmentInfo& info) {
  constexpr float kLargest = std::numeric_limits<Value>::max();
  // A smaller scale would have an inverse that overflows.
  constexpr float kMinScale = 0x1p-120F;
  const Floats d;
  const Ints ints;
  const hn::Rebind<Value, Floats> values;
  const bool keeps_outlier = has_outliers(product, count);
  const auto [outlier, second] = two_largest(in, count, keeps_outlier);
  const float bound = std::max(std::abs(in[outlier]) / 256, std::abs(in[second]));
  const bool is_finite = std::isfinite(in[outlier]);
  const float scale = is_finite && bound >= kMinScale * kLargest ? bound / kLargest : 0;
  const auto inverse = hn::Set(d, scale == 0 ? 0 : kLargest / bound);

  Words sums = hn::Zero(ints);
  for (int64_t i = 0; i < count; i += kLanes) {
    constexpr int kDropped = 32 - 8 * sizeof(Value);
    const Words rounded = hn::NearestInt(hn::Mul(hn::LoadU(d, in + i), inverse));
    sums = hn::Add(sums, rounded);
    const Words low = hn::ShiftRight<kDropped>(hn::ShiftLeft<kDropped>(rounded));
    hn::StoreU(hn::DemoteTo(values, low), values, out + i);
  }
  // Every sum is multiplied by the scale, so a NaN there carries a non-finite input to the output.
  info.scale = is_finite ? scale : NAN;
  const int32_t sum = is_finite ? hn::GetLane(hn::SumOfLanes(ints, sums)) : 0;
  info.sum = static_cast<float>(sum);
  info.offset = -zero_operand(matrix.encoding, product) * sum;
  if (!keeps_outlier) return;
  const bool is_split = bits_of(matrix.encoding) <= 4;
  const int32_t whole =
      hn::GetLane(hn::NearestInt(hn::Mul(hn::Set(d, is_finite ? in[outlier] : 0), inverse)));
  info.outlier_high = static_cast<uint8_t>((whole + 128) >> 8);
  info.outlier_column = outlier;
  info.outlier_line = is_split ? outlier / 8 * 2 + outlier % 2 : outlier / 4;
  info.outlier_word = info.outlier_high << 8 * (is_split ? outlier % 8 / 2 : outlier % 4);
}

template <typename Value>
HWY_INLINE void quantize_block(const float* in, const Matrix& matrix, Product product,
                               const QuantizedInput& input, int64_t block, int64_t token) {
  const int64_t segments = kBlockColumns / input.segment;
  auto* values = reinterpret_cast<Value*>(input.block(block, token));
  for (int64_t s = 0; s < segments; ++s) {
    quantize_segment(in + s * input.segment, input.segment, matrix, product,
                     values + s * input.segment,
                     input.infos[(block * segments + s) * input.tokens + token]);
  }
}

/// Puts the quantized values of a block in the order of `Codes::split`.
template <typename Value>
HWY_INLINE void reorder_block(const QuantizedInput& input, int64_t block, int64_t token) {
  auto* values = reinterpret_cast<Value*>(input.block(block, token));
  // Tiles take alternate words of even and of odd columns. The GEMV takes alternate vectors.
  alignas(16) static constexpr uint8_t kOrders[2][16] = {
      {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15},
      {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15}};
  const Ints d;
  const Words order = hn::BitCast(d, hn::LoadDup128(Bytes(), kOrders[sizeof(Value) - 1]));
  constexpr int64_t kStep = kVectorBytes / sizeof(Value);
  for (Value* at = values; at < values + kBlockColumns; at += 2 * kStep) {
    const Words a = hn::TableLookupBytes(load_words(at), order);
    const Words b = hn::TableLookupBytes(load_words(at + kStep), order);
    store_words(input.tokens == 1 ? hn::ConcatEven(d, b, a) : a, at);
    store_words(input.tokens == 1 ? hn::ConcatOdd(d, b, a) : b, at + kStep);
  }
}

void quantize_row(const float* in, const Planes& planes, Product product,
                  const QuantizedInput& input, int64_t token) {
  const int64_t k_size = planes.matrix.columns;
  for (int64_t first = 0; first < k_size; first += kBlockColumns) {
    float gathered[kBlockColumns];
    const float* values = gathered;
    if (first + kBlockColumns <= k_size && planes.permutation == nullptr) {
      values = in + first;
    } else {
      const int64_t present = std::min(kBlockColumns, k_size - first);
      if (planes.permutation == nullptr) {
        std::copy_n(in + first, present, gathered);
      } else {
        for (int64_t k = 0; k < present; ++k) gathered[k] = in[planes.permutation[first + k]];
      }
      std::fill(gathered + present, gathered + kBlockColumns, 0.0F);
    }
    const int64_t block = first / kBlockColumns;
    if (product == Product::bf16) {
      round_row_to_bf16(values, kBlockColumns, reinterpret_cast<float*>(input.block(block, token)));
    } else if (product == Product::int16) {
      quantize_block<int16_t>(values, planes.matrix, product, input, block, token);
    } else {
      quantize_block<int8_t>(values, planes.matrix, product, input, block, token);
    }
  }
  // This is a pass of its own, because a load stalls if it directly follows smaller stores.
  for (int64_t block = 0; block * kBlockColumns < k_size; ++block) {
    if (product == Product::int16) {
      reorder_block<int16_t>(input, block, token);
    } else if (bits_of(planes.matrix.encoding) <= 4) {
      reorder_block<int8_t>(input, block, token);
    }
  }
}

/// Adds a segment's integer dot products to float totals. Integer sums are exact in any order, and
/// both kernels add the segments in order through this function. So a token's result does not
/// depend on the kernel, on the other tokens or on the number of threads.
HWY_INLINE Vector add_segment(Vector totals, Words sums, const SegmentInfo& info, Vector scales,
                              bool has_zeros, const float* zeros) {
  const Floats d;
  Vector dots = hn::ConvertTo(d, sums);
  if (has_zeros) dots = hn::NegMulAdd(hn::Load(d, zeros), hn::Set(d, info.sum), dots);
  return hn::MulAdd(dots, hn::Mul(scales, hn::Set(d, info.scale)), totals);
}
