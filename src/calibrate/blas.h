#pragma once

#include <cstdint>
#include <string>

/// Dense algebra on the calling thread alone, so that results do not depend on how work is shared.
/// OpenBLAS is opened at the first call: its threads and memory would burden every other command.
namespace shardfit::blas {

/// Floats in rows that are `stride` apart.
template <typename Float>
struct Strided {
  Float* at(int64_t row, int64_t column = 0) const { return data + row * stride + column; }
  Strided from(int64_t row, int64_t column) const { return {at(row, column), stride}; }
  // NOLINTNEXTLINE(google-explicit-constructor): as a pointer becomes one to const.
  operator Strided<const Float>() const { return {data, stride}; }

  Float* data = nullptr;
  int64_t stride = 0;
};
using In = Strided<const float>;
using Out = Strided<float>;

struct Shape {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
};

/// out += factor * a * transpose(b)
void add_row_products(Shape shape, float factor, In a, In b, Out out);
/// out += transpose(a) * b
void add_column_products(Shape shape, In a, In b, Out out);
/// Replaces the lower triangle with its Cholesky factor. False if it is not positive definite.
bool factor_lower(int64_t size, Out matrix);
/// rows = rows * inverse(transpose(lower))
void divide_by_lower(int64_t count, int64_t size, In lower, Out rows);

/// The address space of OpenBLAS: its code, and a buffer for each thread that calls it. It touches
/// little of a buffer, but retries for ever if it cannot map one.
constexpr uint64_t mapped_bytes(int threads) {
  return (40 + uint64_t{128} * threads) << 20;
}
/// An IoError if it does not load.
void load();
/// Its version and the kernels that it chose, or why it does not load.
std::string summary();

}  // namespace shardfit::blas
