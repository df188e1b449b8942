#include "calibrate/grid.h"

#include <cstring>

#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {

Grid::Grid(const Matrix& matrix, const std::byte* packed, bool is_across)
    : matrix_(matrix),
      is_across_(is_across),
      half_range_(static_cast<float>(1 << (bits_of(matrix.encoding) - 1))),
      cells_(matrix.bytes(Plane::scales) / bytes_of(matrix.scaling.type)),
      of_outputs_(matrix.rows),
      of_inputs_(matrix.columns) {
  float divisor = 1;
  if (matrix.scaling.has_global_scale)
    std::memcpy(&divisor, packed + matrix.offset(Plane::global_scale), 4);
  const std::byte* scales = packed + matrix.offset(Plane::scales);
  const std::byte* zeros =
      matrix.scaling.zero_points ? packed + matrix.offset(Plane::zero_points) : nullptr;
  for (int64_t i = 0; i < std::ssize(cells_); ++i) {
    cells_[i] = {scale_at(matrix.scaling.type, scales, i) / divisor,
                 zeros == nullptr ? 0 : static_cast<float>(static_cast<int8_t>(zeros[i]))};
  }
  for (int64_t row = 0; row < matrix.rows; ++row)
    of_outputs_[row] = matrix.block_of(row) * matrix.groups();
  for (int64_t column = 0; column < matrix.columns; ++column)
    of_inputs_[column] = column / matrix.scaling.group;
  if (is_across) std::swap(of_outputs_, of_inputs_);
}

uint32_t Grid::code(float level, const Cell& cell) const {
  // After scaling by a power of two, an FP8 or FP4 value has the same bits as the top of an f16.
  if (matrix_.encoding == Encoding::e4m3) {
    return (level < 0 ? 0x80 : 0) | to_f16(std::abs(level) * 0x1p-8F) >> 7;
  }
  if (matrix_.encoding == Encoding::e2m1) {
    return (level < 0 ? 0x8 : 0) | to_f16(std::abs(level) * 0x1p-14F) >> 9;
  }
  const float offset = matrix_.encoding == Encoding::int8 ? 0 : half_range_;
  return static_cast<int32_t>(level + cell.zero + offset) & 0xff;
}

void Grid::pack(std::span<const float> levels, std::byte* packed) const {
  const int bits = bits_of(matrix_.encoding);
  const size_t inputs = of_inputs_.size();
  std::fill_n(packed, matrix_.bytes(Plane::codes), std::byte{0});
  for (int64_t row = 0; row < matrix_.rows; ++row) {
    std::byte* next = packed + row * matrix_.row_bytes();
    uint32_t waiting = 0;
    int filled = 0;
    for (int64_t column = 0; column < matrix_.columns; ++column) {
      const int64_t output = is_across_ ? column : row;
      const int64_t input = is_across_ ? row : column;
      waiting |= code(levels[output * inputs + input], cell(output, input)) << filled;
      filled += bits;
      if (filled < 8) continue;
      *next++ = static_cast<std::byte>(waiting);
      waiting >>= 8;
      filled -= 8;
    }
    if (filled > 0) *next = static_cast<std::byte>(waiting);
  }
}

}  // namespace shardfit
