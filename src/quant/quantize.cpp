// Highway compiles this file once for each instruction set.

#include "quant/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.h"
#include "quant/small_floats.h"

// The encoders need vectors whose length is known when they are compiled.
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/quantize.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardfit::HWY_NAMESPACE {
namespace {

#include "quant/rounding-inl.h"

#include "quant/scale_search-inl.h"

/// A few rows of a weight, one in each SIMD lane. The column range starts at the boundary of both a
/// group and a word of codes. Lanes past the last row repeat that row.
class Strip {
 public:
  Strip(const Matrix& matrix, std::byte* packed, Range rows, Range columns, float* values)
      : matrix_(matrix), packed_(packed), rows_(rows), columns_(columns), values_(values) {}

  void load(const FloatRows& input) {
    switch (input.matrix.encoding) {
      case Encoding::bf16:
        return transpose<uint16_t>(input, [](uint16_t bits) { return from_bf16(bits); });
      case Encoding::f16:
        return transpose<uint16_t>(input, [](uint16_t bits) { return from_f16(bits); });
      default:
        return transpose<float>(input, [](float value) { return value; });
    }
  }

  Group group(int64_t column, float* importance) const {
    return {values_ + (column - columns_.begin) * kLanes,
            std::min(matrix_.scaling.group, columns_.end - column), importance};
  }

  void store(const QuantParams& params, int64_t column) const {
    const Scaling& scaling = matrix_.scaling;
    const auto scales = lanes_of(scale_bits(scaling.type, params.scale));
    const auto zeros = lanes_of(hn::ConvertTo(Ints(), params.zero));
    std::byte* scale_plane = packed_ + matrix_.offset(Plane::scales);
    const uint64_t zero_plane = scaling.zero_points ? matrix_.offset(Plane::zero_points) : 0;
    const int64_t groups = matrix_.groups();
    const uint64_t bytes = bytes_of(scaling.type);
    int64_t block = matrix_.block_of(rows_.begin) * groups + column / scaling.group;
    for (int64_t lane = 0; lane < rows_.size(); lane += scaling.block_rows, block += groups) {
      store_low_bytes(scales[lane], bytes, scale_plane + block * bytes);
      if (scaling.zero_points) store_low_bytes(zeros[lane], 1, packed_ + zero_plane + block);
    }
  }

  /// Packs the codes into the weight. Every value must already have been replaced by its code.
  void store_codes() const {
    const int bits = bits_of(matrix_.encoding);
    const uint64_t row_bytes = matrix_.row_bytes();
    std::byte* const first_row = packed_ + rows_.begin * row_bytes;
    uint64_t at = columns_.begin * bits / 8;
    const auto emit = [&](IntVector word) {
      const auto words = lanes_of(word);
      const uint64_t bytes = std::min<uint64_t>(4, row_bytes - at);
      for (int64_t lane = 0; lane < rows_.size(); ++lane) {
        store_low_bytes(words[lane], bytes, first_row + lane * row_bytes + at);
      }
      at += 4;
    };
    IntVector word = hn::Zero(Ints());
    int filled = 0;
    for (int64_t column = 0; column < columns_.size(); ++column) {
      const IntVector code = bits_of_floats(hn::LoadU(Floats(), values_ + column * kLanes));
      word = word | hn::ShiftLeftSame(code, filled);
      filled += bits;
      if (filled < 32) continue;
      emit(word);
      filled -= 32;
      word = hn::ShiftRightSame(code, bits - filled);
    }
    if (filled > 0) emit(word);
  }

  double sum_over_rows(Vector values) const {
    const auto each = lanes_of(values);
    return std::accumulate(each.begin(), each.begin() + rows_.size(), 0.0);
  }

 private:
  template <typename Stored, typename Upcast>
  void transpose(const FloatRows& input, const Upcast& upcast) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(rows_.begin + lane, rows_.end - 1);
      const std::byte* source =
          input.bytes + (row * matrix_.columns + columns_.begin) * sizeof(Stored);
      const int64_t count = columns_.size();
      float* const target = values_ + lane;
#pragma GCC unroll 8
      for (int64_t column = 0; column < count; ++column) {
        Stored stored{};
        std::memcpy(&stored, source + column * sizeof(Stored), sizeof(Stored));
        target[column * kLanes] = upcast(stored);
      }
    }
  }

  static void store_low_bytes(int32_t value, uint64_t bytes, std::byte* target) {
    if (bytes == 4) {
      std::memcpy(target, &value, 4);
      return;
    }
    for (uint64_t i = 0; i < bytes; ++i) target[i] = static_cast<std::byte>(value >> (8 * i));
  }

  const Matrix& matrix_;
  std::byte* packed_;
  Range rows_;
  Range columns_;
  float* values_;
};

/// The returned `squared_weights` is NaN if any weight is not finite.
QuantError quantize_tile(const Scheme& scheme, const FloatRows& input, const Matrix& matrix,
                         std::byte* packed, float global_scale, Range rows, Range columns,
                         float* scratch) {
  float* const importance = scratch;
  float* const panel = scratch + kLanes * columns.size();
  const GroupQuantizer quantizer{matrix.encoding, matrix.scaling, scheme.uses_reciprocal,
                                 global_scale};
  const auto for_each_strip = [&](const auto& visit) {
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      Strip strip(matrix, packed, {row, std::min(row + kLanes, rows.end)}, columns,
                  panel + (row - rows.begin) * columns.size());
      visit(strip);
    }
  };
  for_each_strip([&](Strip& strip) { strip.load(input); });

  QuantError sums;
  for (int64_t column = columns.begin; column < columns.end; column += matrix.scaling.group) {
    const float* column_importance =
        input.importance == nullptr ? nullptr : input.importance + column;
    Vector block_largest = splat(0);
    if (scheme.square_blocks) {
      for_each_strip([&](const Strip& strip) {
        block_largest =
            hn::Max(block_largest, bounds_of(strip.group(column, importance)).largest());
      });
      block_largest = hn::MaxOfLanes(Floats(), block_largest);
    }
    for_each_strip([&](const Strip& strip) {
      const Group group = strip.group(column, importance);
      const Bounds bounds = bounds_of(group);
      sums.squared_weights += strip.sum_over_rows(bounds.squares);
      if (std::isnan(sums.squared_weights)) return;
      const QuantParams params = scheme.square_blocks
                                     ? quantizer.fp8_params(block_largest)
                                     : quantizer.choose_params(group, bounds, column_importance);
      sums.squared_error += strip.sum_over_rows(quantizer.replace_by_codes(group, params));
      strip.store(params, column);
    });
  }
  for_each_strip([](const Strip& strip) { strip.store_codes(); });
  return sums;
}

}  // namespace
}  // namespace shardfit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace shardfit {
namespace {

HWY_EXPORT(quantize_tile);

constexpr int64_t kMaxLanes = 8;

int64_t tile_rows(const Matrix& matrix) {
  return matrix.scaling.block_rows > 1 ? matrix.scaling.block_rows : kMaxLanes;
}

int64_t tile_columns(const Matrix& matrix) {
  return std::min(round_up<int64_t>(128, std::lcm(matrix.scaling.group, 32)), matrix.columns);
}

[[noreturn]] void reject_not_finite(const FloatRows& rows) {
  fail(
      "tensor {} holds a weight that is NaN or infinite; the file is damaged, or its training "
      "diverged",
      quote(rows.tensor));
}

/// Returns a global scale that puts the largest group scale near the top of E4M3's range. It is a
/// power of two, so it only shifts exponents. Weights that share it therefore decode as they would
/// alone, and exactly even in bf16.
float global_scale_for(float largest) {
  constexpr int kTop = 10;  // 2^10 / 4 is still under 448.
  return largest > 0 ? std::ldexp(1.0F, std::min(kTop - 1 - std::ilogb(largest), 100)) : 1;
}

template <typename Bits>
Bits largest_bits(const FloatRows& rows) {
  Bits largest = 0;
  const int64_t count = rows.matrix.rows * rows.matrix.columns;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, rows.bytes + i * sizeof(Bits), sizeof(Bits));
    largest = std::max<Bits>(largest, bits & std::numeric_limits<Bits>::max());
  }
  return largest;
}

}  // namespace

QuantError quantize(const Scheme& scheme, const FloatRows& rows, std::byte* packed,
                    ThreadPool& pool, float largest) {
  const Matrix matrix = scheme.matrix_for(rows.matrix);
  const Scaling& scaling = matrix.scaling;
  const float global_scale = scaling.has_global_scale ? global_scale_for(largest) : 1;
  if (scaling.has_global_scale)
    std::memcpy(packed + matrix.offset(Plane::global_scale), &global_scale, 4);

  const int64_t height = tile_rows(matrix);
  const int64_t width = tile_columns(matrix);
  const int64_t across = ceil_div(matrix.columns, width);
  const int64_t tiles = ceil_div(matrix.rows, height) * across;
  // Threads take runs of tiles as they become free. The sums are added in a fixed order.
  const int64_t run = ceil_div<int64_t>(32768, height * width);
  std::vector<QuantError> sums(ceil_div(tiles, run));
  std::atomic<size_t> next = 0;
  const auto quantize_tile = HWY_DYNAMIC_DISPATCH(quantize_tile);
  pool.run([&](const ThreadPool::Worker&) {
    std::vector<float> panel;
    for (size_t index = next++; index < sums.size(); index = next++) {
      panel.resize(quantize_thread_bytes(matrix) / sizeof(float));
      const int64_t first = static_cast<int64_t>(index) * run;
      QuantError sum;
      for (int64_t tile = first; tile < std::min(first + run, tiles); ++tile) {
        const int64_t row = tile / across * height;
        const int64_t column = tile % across * width;
        sum += quantize_tile(scheme, rows, matrix, packed, global_scale,
                             {row, std::min(row + height, matrix.rows)},
                             {column, std::min(column + width, matrix.columns)}, panel.data());
      }
      sums[index] = sum;
    }
  });

  QuantError total;
  for (const QuantError& sum : sums) total += sum;
  if (std::isnan(total.squared_weights)) reject_not_finite(rows);
  return total;
}

uint64_t quantize_thread_bytes(const Matrix& quantized) {
  // Room for the tile, and for the importance of one strip's weights.
  const int64_t rows = round_up(tile_rows(quantized), kMaxLanes) + kMaxLanes;
  return rows * tile_columns(quantized) * sizeof(float);
}

float largest_magnitude(const FloatRows& rows) {
  // Without the sign bit, floats sort like their bit patterns, and NaN sorts last.
  const Encoding encoding = rows.matrix.encoding;
  const float largest = encoding == Encoding::f32
                            ? std::bit_cast<float>(largest_bits<int32_t>(rows))
                        : encoding == Encoding::f16 ? from_f16(largest_bits<int16_t>(rows))
                                                    : from_bf16(largest_bits<int16_t>(rows));
  if (!std::isfinite(largest)) reject_not_finite(rows);
  return largest;
}

}  // namespace shardfit

#endif
