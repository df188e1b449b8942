#pragma once

#include <cstddef>
#include <string_view>

#include "base/thread_pool.h"
#include "encoding/matrix.h"
#include "encoding/scheme.h"

namespace shardfit {

/// Rows of a weight as a checkpoint stores them: f32, f16 or bf16.
struct PlainRows {
  Matrix matrix;
  const std::byte* bytes = nullptr;
  std::string_view tensor;  ///< For messages.
  /// If not null, how much each column's squared error counts in the search for a scale.
  /// Otherwise a weight counts by how far it stands out from its group.
  const float* importance = nullptr;
};

/// Sums of squares over some weights.
struct Distortion {
  double error = 0;
  double weights = 0;

  Distortion& operator+=(const Distortion& other) {
    error += other.error;
    weights += other.weights;
    return *this;
  }
};

/// Fills `packed` with the planes of `scheme.matrix_for(rows.matrix)`. A weight may come in pieces
/// that start at multiples of its `block_rows`: each is the `Matrix::slice` of the whole. The bytes
/// depend on neither the pieces, the threads nor the CPU. A weight that is NaN or infinite is an
/// InputError.
///
/// A `divided` matrix takes `largest`: the `largest_magnitude` of all its pieces, or more.
Distortion quantize(const Scheme& scheme, const PlainRows& rows, std::byte* packed,
                    ThreadPool& pool, float largest = 0);

/// What `quantize` allocates on each thread.
uint64_t quantize_thread_bytes(const Matrix& quantized);

/// A weight that is NaN or infinite is an InputError.
float largest_magnitude(const PlainRows& rows);

}  // namespace shardfit
