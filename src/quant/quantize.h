// Round-to-nearest weight quantization, with a search for the best scale of each group.

#pragma once

#include <cstddef>
#include <string_view>

#include "base/thread_pool.h"
#include "quant/matrix.h"
#include "quant/scheme.h"

namespace shardfit {

/// Unquantized rows of a weight, as a checkpoint stores them: f32, f16 or bf16.
struct FloatRows {
  Matrix matrix;
  const std::byte* bytes = nullptr;
  std::string_view tensor;  ///< The tensor's name, for error messages.
  /// Optional factor on each column's squared error in the scale search. If it is null, the errors
  /// of a group's outliers count more.
  const float* importance = nullptr;
};

/// Both members are sums over the weights.
struct QuantError {
  double squared_error = 0;
  double squared_weights = 0;

  QuantError& operator+=(const QuantError& other) {
    squared_error += other.squared_error;
    squared_weights += other.squared_weights;
    return *this;
  }
};

/// Quantizes `rows`, and fills `packed` with the planes of `scheme.matrix_for(rows.matrix)`. Throws
/// InputError if a weight is NaN or infinite.
///
/// A weight may be quantized in row blocks that start at multiples of its `block_rows`. Each result
/// is then a `Matrix::slice` of the whole. The bytes do not depend on the row blocks, the thread
/// count or the CPU.
///
/// A matrix with a global scale needs `largest`, which is at least the `largest_magnitude` of all
/// its row blocks.
QuantError quantize(const Scheme& scheme, const FloatRows& rows, std::byte* packed,
                    ThreadPool& pool, float largest = 0);

/// Returns the bytes that `quantize` allocates on each thread.
uint64_t quantize_thread_bytes(const Matrix& quantized);

/// Throws InputError if a weight is NaN or infinite.
float largest_magnitude(const FloatRows& rows);

}  // namespace shardfit
