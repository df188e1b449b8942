#include "encoding/matrix.h"

#include <cstring>

#include "encoding/half.h"

namespace shardfit {
namespace {

template <typename Stored>
Stored load(const std::byte* row, int64_t column) {
  Stored value{};
  std::memcpy(&value, row + column * sizeof(Stored), sizeof(Stored));
  return value;
}

float decode(Encoding encoding, const std::byte* row, int64_t column) {
  if (encoding == Encoding::f32) return load<float>(row, column);
  const auto bits = load<uint16_t>(row, column);
  return encoding == Encoding::bf16 ? from_bf16(bits) : from_f16(bits);
}

}  // namespace

void decode_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
                 float* tile) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      *tile++ = decode(matrix.encoding, packed + row * matrix.row_bytes(), column);
    }
  }
}

}  // namespace shardfit
