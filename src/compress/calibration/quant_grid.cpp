#include "compress/calibration/quant_grid.h"

#include <cstring>

#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {

QuantGrid::QuantGrid(const Matrix& matrix, const std::byte* packed, bool transposed_groups)
    : matrix_(matrix),
      transposed_groups_(transposed_groups),
      half_range_(static_cast<float>(1 << (bits_of(matrix.encoding) - 1))),
      params_(matrix.bytes(Plane::scales) / bytes_of(matrix.scaling.type)),
      output_offsets_(matrix.rows),
      input_offsets_(matrix.columns) {
  float global_scale = 1;
  if (matrix.scaling.has_global_scale)
    std::memcpy(&global_scale, packed + matrix.offset(Plane::global_scale), 4);
  const std::byte* scales = packed + matrix.offset(Plane::scales);
  const std::byte* zeros =
      matrix.scaling.zero_points ? packed + matrix.offset(Plane::zero_points) : nullptr;
  for (int64_t i = 0; i < std::ssize(params_); ++i) {
    params_[i] = {scale_at(matrix.scaling.type, scales, i) / global_scale,
                  zeros == nullptr ? 0 : static_cast<float>(static_cast<int8_t>(zeros[i]))};
  }
  for (int64_t row = 0; row < matrix.rows; ++row)
    output_offsets_[row] = matrix.block_of(row) * matrix.groups();
  for (int64_t column = 0; column < matrix.columns; ++column)
    input_offsets_[column] = column / matrix.scaling.group;
  if (transposed_groups) std::swap(output_offsets_, input_offsets_);
}

uint32_t QuantGrid::code(float level, const QuantParams& params) const {
  // After scaling by a power of two, an FP8 or FP4 value has the same bits as the top of an f16.
  if (matrix_.encoding == Encoding::e4m3) {
    return (level < 0 ? 0x80 : 0) | to_f16(std::abs(level) * 0x1p-8F) >> 7;
  }
  if (matrix_.encoding == Encoding::e2m1) {
    return (level < 0 ? 0x8 : 0) | to_f16(std::abs(level) * 0x1p-14F) >> 9;
  }
  const float offset = matrix_.encoding == Encoding::int8 ? 0 : half_range_;
  return static_cast<int32_t>(level + params.zero_point + offset) & 0xff;
}

void QuantGrid::pack(std::span<const float> levels, std::byte* packed) const {
  const int bits = bits_of(matrix_.encoding);
  const size_t inputs = input_offsets_.size();
  std::fill_n(packed, matrix_.bytes(Plane::codes), std::byte{0});
  for (int64_t row = 0; row < matrix_.rows; ++row) {
    std::byte* next = packed + row * matrix_.row_bytes();
    uint32_t bit_buffer = 0;
    int filled = 0;
    for (int64_t column = 0; column < matrix_.columns; ++column) {
      const int64_t output = transposed_groups_ ? column : row;
      const int64_t input = transposed_groups_ ? row : column;
      bit_buffer |= code(levels[output * inputs + input], params(output, input)) << filled;
      filled += bits;
      if (filled < 8) continue;
      *next++ = static_cast<std::byte>(bit_buffer);
      bit_buffer >>= 8;
      filled -= 8;
    }
    if (filled > 0) *next = static_cast<std::byte>(bit_buffer);
  }
}

}  // namespace shardfit
