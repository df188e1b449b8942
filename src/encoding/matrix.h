// The in-memory layout of a weight matrix, quantized or not, and the functions that dequantize and
// slice it. Every checkpoint format is converted to this layout.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "base/numeric.h"

namespace shardfit {

/// The storage type of one weight. Codes narrower than a byte are packed starting at the low bits
/// of a row's first byte. A `uintN` code holds its value plus 2^(N-1), and its rows are padded to
/// whole 32-bit words.
enum class Encoding { f32, f16, bf16, e4m3, e2m1, int8, uint8, uint4, uint3, uint2 };

constexpr int bits_of(Encoding encoding) {
  constexpr std::array kBits = {32, 16, 16, 8, 4, 8, 8, 4, 3, 2};
  return kBits[static_cast<size_t>(encoding)];
}

constexpr bool is_quantized(Encoding encoding) {
  return encoding > Encoding::bf16;
}

enum class ScaleType { f32, f16, bf16, e4m3, e8m0 };

constexpr uint64_t bytes_of(ScaleType type) {
  return type == ScaleType::f32 ? 4 : type <= ScaleType::bf16 ? 2 : 1;
}

/// A quantized weight equals (code - zero point) * scale / global scale. A block of `block_rows` by
/// `group` weights shares one scale and one zero point. The last blocks may be partial.
struct Scaling {
  ScaleType type = ScaleType::f32;
  int64_t block_rows = 1;
  int64_t group = 1;
  int64_t skipped_rows = 0;  ///< Rows missing from the first block, if a slice starts inside it.
  bool zero_points = false;
  /// Columns are stored permuted, as with GPTQ's `g_idx`.
  bool reordered = false;
  /// The tensor has one more scale for all its weights, as in NVFP4.
  bool divided = false;

  bool operator==(const Scaling&) const = default;
};

/// The arrays of a packed weight, in the order in which they lie in memory.
enum class Plane {
  codes,        ///< Whole rows, one after another.
  scales,       ///< [block of rows][group]
  zero_points,  ///< int8, shaped like the scales.
  order,        ///< int32: the original column index of each stored column.
  divisor,      ///< One float.
};
inline constexpr std::array kPlanes = {Plane::codes, Plane::scales, Plane::zero_points,
                                       Plane::order, Plane::divisor};

/// The shape and layout of a packed weight. A vector has one row. Each plane starts on a cache
/// line.
struct Matrix {
  Encoding encoding = Encoding::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  Scaling scaling;  ///< Used only by quantized encodings.

  /// Valid only for an unquantized encoding.
  constexpr uint64_t element_bytes() const { return bits_of(encoding) / 8; }
  constexpr uint64_t row_bytes() const {
    return ceil_div(round_up(columns * bits_of(encoding), encoding >= Encoding::uint8 ? 32 : 1), 8);
  }
  constexpr int64_t groups() const { return ceil_div(columns, scaling.group); }
  constexpr int64_t block_of(int64_t row) const {
    return (scaling.skipped_rows + row) / scaling.block_rows;
  }

  /// Returns the byte range within `plane` that the given rows need.
  constexpr Range extent(Plane plane, Range some) const {
    const auto row_length = static_cast<int64_t>(row_bytes());
    if (plane == Plane::codes) return {some.begin * row_length, some.end * row_length};
    if (!is_quantized(encoding)) return {};
    if (plane == Plane::order) return {0, scaling.reordered ? 4 * columns : 0};
    if (plane == Plane::divisor) return {0, scaling.divided ? 4 : 0};
    const auto each = static_cast<int64_t>(plane == Plane::scales ? bytes_of(scaling.type)
                                           : scaling.zero_points  ? 1
                                                                  : 0);
    return {block_of(some.begin) * groups() * each, (block_of(some.end - 1) + 1) * groups() * each};
  }
  constexpr uint64_t bytes(Plane plane) const { return extent(plane, {0, rows}).size(); }
  constexpr uint64_t offset(Plane plane) const {
    uint64_t at = 0;
    for (int before = 0; before < static_cast<int>(plane); ++before) {
      at += round_up(bytes(static_cast<Plane>(before)), 64);
    }
    return at;
  }
  /// Returns the total size, up to the end of the last plane that is present.
  constexpr uint64_t bytes() const {
    auto last = Plane::divisor;
    while (last != Plane::codes && bytes(last) == 0) {
      last = static_cast<Plane>(static_cast<int>(last) - 1);
    }
    return offset(last) + bytes(last);
  }

  /// Returns the layout of the given rows as a separate weight. Each of its planes holds the
  /// `extent` of those rows.
  constexpr Matrix slice(Range some) const {
    Matrix part = *this;
    part.rows = some.size();
    part.scaling.skipped_rows = (scaling.skipped_rows + some.begin) % scaling.block_rows;
    return part;
  }

  /// Returns the layout of the given columns as a separate weight, which must not be `act_order`.
  /// If the range starts inside a group, the slice gets smaller groups, and neighbouring groups
  /// repeat a scale.
  constexpr Matrix slice_columns(Range some) const {
    Matrix part = *this;
    part.columns = some.size();
    if (!is_quantized(encoding) || part.columns == columns) return part;
    part.scaling.group =
        groups_of(some).size() == 1 ? part.columns : std::gcd(some.begin, scaling.group);
    return part;
  }
  constexpr Range groups_of(Range some_columns) const {
    return {some_columns.begin / scaling.group, ceil_div(some_columns.end, scaling.group)};
  }

  bool operator==(const Matrix&) const = default;
};

/// Dequantizes any tile of a packed weight into `tile`, row-major and in the original column order.
/// An encoding needs only this function to get a correct matmul.
void decode_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
                 float* tile);

/// Fills `part` with the planes of `matrix.slice(rows).slice_columns(columns)`. The values stay
/// exactly the same.
void copy_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
               std::byte* part);

}  // namespace shardfit
