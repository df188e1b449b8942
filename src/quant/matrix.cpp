#include "quant/matrix.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "quant/small_floats.h"

namespace shardfit {
namespace {

template <typename Stored>
Stored load(const std::byte* array, int64_t index) {
  Stored value{};
  std::memcpy(&value, array + index * sizeof(Stored), sizeof(Stored));
  return value;
}

int field(const std::byte* row, int64_t column, int bits) {
  const int64_t byte = column * bits / 8;
  const int shift = static_cast<int>(column * bits % 8);
  const int above = shift + bits > 8 ? load<uint8_t>(row, byte + 1) << 8 : 0;
  return ((above | load<uint8_t>(row, byte)) >> shift) & ((1 << bits) - 1);
}

[[gnu::always_inline]] inline float decode(Encoding encoding, const std::byte* row,
                                           int64_t column) {
  switch (encoding) {
    case Encoding::f32:
      return load<float>(row, column);
    case Encoding::f16:
      return from_f16(load<uint16_t>(row, column));
    case Encoding::bf16:
      return from_bf16(load<uint16_t>(row, column));
    case Encoding::e4m3:
      return from_e4m3(load<uint8_t>(row, column));
    case Encoding::e2m1:
      return from_e2m1(field(row, column, 4));
    case Encoding::int8:
      return load<int8_t>(row, column);
    default:
      const int bits = bits_of(encoding);
      return static_cast<float>(field(row, column, bits) - (1 << (bits - 1)));
  }
}

void decode_quantized(const Matrix& matrix, const std::byte* packed, int64_t row, Range columns,
                      float* values) {
  const Scaling& scaling = matrix.scaling;
  const std::byte* codes = packed + row * matrix.row_bytes();
  const uint64_t scales = matrix.offset(Plane::scales);
  const uint64_t zero_points = matrix.offset(Plane::zero_points);
  const uint64_t permutation = matrix.offset(Plane::permutation);
  const float global_scale =
      scaling.has_global_scale ? load<float>(packed + matrix.offset(Plane::global_scale), 0) : 1;
  const int64_t first_block = matrix.block_of(row) * matrix.groups();
  const Range searched = scaling.act_order ? Range{0, matrix.columns} : columns;
  for (int64_t stored = searched.begin; stored < searched.end; ++stored) {
    const int64_t column = scaling.act_order ? load<int32_t>(packed + permutation, stored) : stored;
    if (column < columns.begin || column >= columns.end) continue;
    const int64_t block = first_block + stored / scaling.group;
    const float zero = scaling.zero_points ? load<int8_t>(packed + zero_points, block) : 0;
    values[column - columns.begin] =
        (decode(matrix.encoding, codes, stored) - zero) *
        (scale_at(scaling.type, packed + scales, block) / global_scale);
  }
}

void copy_codes(const std::byte* row, Range columns, int bits, std::span<std::byte> to) {
  std::ranges::fill(to, std::byte{0});
  int64_t done = 0;
  if (columns.begin * bits % 8 == 0) {
    done = bits >= 8 ? columns.size() : columns.size() / 8 * 8;
    std::memcpy(to.data(), row + columns.begin * bits / 8, done * bits / 8);
  }
  for (; done < columns.size(); ++done) {
    const int shifted = field(row, columns.begin + done, bits) << (done * bits % 8);
    to[done * bits / 8] |= static_cast<std::byte>(shifted & 0xff);
    if (shifted > 0xff) to[done * bits / 8 + 1] |= static_cast<std::byte>(shifted >> 8);
  }
}

}  // namespace

void copy_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
               std::byte* part) {
  const Matrix tile = matrix.slice(rows).slice_columns(columns);
  for (int64_t row = 0; row < tile.rows; ++row) {
    copy_codes(packed + (rows.begin + row) * matrix.row_bytes(), columns, bits_of(matrix.encoding),
               {part + row * tile.row_bytes(), tile.row_bytes()});
  }
  for (const Plane plane : {Plane::scales, Plane::zero_points}) {
    if (tile.bytes(plane) == 0) continue;
    const uint64_t entry_bytes = plane == Plane::scales ? bytes_of(matrix.scaling.type) : 1;
    const std::byte* from = packed + matrix.offset(plane);
    std::byte* to = part + tile.offset(plane);
    for (int64_t block = matrix.block_of(rows.begin); block <= matrix.block_of(rows.end - 1);
         ++block) {
      for (int64_t column = columns.begin; column < columns.end; column += tile.scaling.group) {
        const int64_t index = block * matrix.groups() + column / matrix.scaling.group;
        to = std::copy_n(from + index * entry_bytes, entry_bytes, to);
      }
    }
  }
  for (const Plane plane : {Plane::permutation, Plane::global_scale}) {
    if (tile.bytes(plane) == 0) continue;
    std::memcpy(part + tile.offset(plane), packed + matrix.offset(plane), tile.bytes(plane));
  }
}

void decode_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
                 float* tile) {
  for (int64_t row = rows.begin; row < rows.end; ++row, tile += columns.size()) {
    if (is_quantized(matrix.encoding)) {
      decode_quantized(matrix, packed, row, columns, tile);
      continue;
    }
    const std::byte* codes = packed + row * matrix.row_bytes();
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      tile[column - columns.begin] = decode(matrix.encoding, codes, column);
    }
  }
}

}  // namespace shardfit
