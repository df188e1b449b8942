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
  /// One factor for each column, which multiplies its squared error in the scale search. If this is
  /// null, the search gives extra importance to each group's outliers.
  const float* importance = nullptr;
};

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
/// A weight may be quantized in several calls, a range of rows at a time. Each range must start at
/// a multiple of `block_rows`, and gives a `Matrix::slice` of the whole. The bytes do not depend on
/// the ranges, the thread count or the CPU.
///
/// If the scheme has a global scale, `largest` must be at least the `largest_magnitude` of the
/// whole weight.
QuantError quantize(const Scheme& scheme, const FloatRows& rows, std::byte* packed,
                    ThreadPool& pool, float largest = 0);

/// Returns the bytes that `quantize` allocates on each thread.
uint64_t quantize_thread_bytes(const Matrix& quantized);

/// Throws InputError if a weight is NaN or infinite.
float largest_magnitude(const FloatRows& rows);

}  // namespace shardfit
