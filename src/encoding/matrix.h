#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numeric.h"

namespace shardfit {

enum class Encoding { f32, f16, bf16 };

/// The geometry of a packed weight: whole rows, one after another. A vector has one row.
struct Matrix {
  Encoding encoding = Encoding::f32;
  int64_t rows = 0;
  int64_t columns = 0;

  constexpr uint64_t element_bytes() const { return encoding == Encoding::f32 ? 4 : 2; }
  constexpr uint64_t row_bytes() const { return columns * element_bytes(); }
  constexpr uint64_t bytes() const { return rows * row_bytes(); }
};

/// Decodes any tile of a packed weight into `tile`, row by row. This alone gives an encoding a
/// correct product.
void decode_tile(const Matrix& matrix, const std::byte* packed, Range rows, Range columns,
                 float* tile);

}  // namespace shardfit
