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
enum class Encoding { f32, f16, bf16, e4m3, e2m1, int8, uint8, uint6, uint5, uint4, uint3, uint2 };

constexpr int bits_of(Encoding encoding) {
  constexpr std::array kBits = {32, 16, 16, 8, 4, 8, 8, 6, 5, 4, 3, 2};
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
  bool act_order = false;
  /// The tensor has one more scale for all its weights, as in NVFP4.
  bool has_global_scale = false;

  bool operator==(const Scaling&) const = default;
};

/// The arrays of a packed weight, in the order in which they lie in memory.
enum class Plane {
  codes,         ///< Whole rows, one after another.
  scales,        ///< [block of rows][group]
  zero_points,   ///< int8, shaped like the scales.
  permutation,   ///< int32: the original column index of each stored column.
  global_scale,  ///< One float.
};
inline constexpr std::array kPlanes = {Plane::codes, Plane::scales, Plane::zero_points,
                                       Plane::permutation, Plane::global_scale};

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
  constexpr Range extent(Plane plane, Range row_range) const {
    const auto row_length = static_cast<int64_t>(row_bytes());
    if (plane == Plane::codes) return {row_range.begin * row_length, row_range.end * row_length};
    if (!is_quantized(encoding)) return {};
    if (plane == Plane::permutation) return {0, scaling.act_order ? 4 * columns : 0};
    if (plane == Plane::global_scale) return {0, scaling.has_global_scale ? 4 : 0};
    const auto entry_bytes = static_cast<int64_t>(plane == Plane::scales ? bytes_of(scaling.type)
                                                  : scaling.zero_points  ? 1
                                                                         : 0);
    return {block_of(row_range.begin) * groups() * entry_bytes,
            (block_of(row_range.end - 1) + 1) * groups() * entry_bytes};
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
    auto last = Plane::global_scale;
    while (last != Plane::codes && bytes(last) == 0) {
      last = static_cast<Plane>(static_cast<int>(last) - 1);
    }
    return offset(last) + bytes(last);
  }

  /// Returns the layout of the given rows as a separate weight. Each of its planes holds the
  /// `extent` of those rows.
  constexpr Matrix slice(Range row_range) const {
    Matrix part = *this;
    part.rows = row_range.size();
    part.scaling.skipped_rows = (scaling.skipped_rows + row_range.begin) % scaling.block_rows;
    return part;
  }

  /// Returns the layout of the given columns as a separate weight. This matrix must not be
  /// `act_order`. If the range starts inside a group, the slice gets smaller groups, and
  /// neighbouring groups repeat a scale.
  constexpr Matrix slice_columns(Range column_range) const {
    Matrix part = *this;
    part.columns = column_range.size();
    if (!is_quantized(encoding) || part.columns == columns) return part;
    part.scaling.group = groups_of(column_range).size() == 1
                             ? part.columns
                             : std::gcd(column_range.begin, scaling.group);
    return part;
  }
  constexpr Range groups_of(Range column_range) const {
    return {column_range.begin / scaling.group, ceil_div(column_range.end, scaling.group)};
  }

  bool operator==(const Matrix&) const = default;
};

/// Dequantizes any tile of a packed weight into `tile`, row-major and in the original column order.
/// The reference matmul needs only this function to support a new encoding.
void decode_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
                 float* tile);

/// Fills `part` with the planes of `matrix.slice(rows).slice_columns(columns)`. The values stay
/// exactly the same.
void copy_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
               std::byte* part);

}  // namespace shardfit
