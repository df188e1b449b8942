// Single-threaded BLAS and LAPACK routines for calibration: GEMM, Cholesky and a triangular solve.
#pragma once

#include <cstdint>
#include <string>

/// OpenBLAS runs on the calling thread only, so results do not depend on the number of threads. The
/// library is loaded on first use, so that other commands do not pay for its threads and memory.
namespace shardfit::blas {

/// A view of a row-major matrix whose rows are `stride` floats apart.
template <typename Float>
struct Strided {
  Float* at(int64_t row, int64_t column = 0) const { return data + row * stride + column; }
  Strided from(int64_t row, int64_t column) const { return {at(row, column), stride}; }
  // NOLINTNEXTLINE(google-explicit-constructor): converts like `float*` to `const float*`.
  operator Strided<const Float>() const { return {data, stride}; }

  Float* data = nullptr;
  int64_t stride = 0;
};
using ConstView = Strided<const float>;
using View = Strided<float>;

struct GemmShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

/// out += alpha * a * transpose(b)
void add_gemm_nt(GemmShape shape, float alpha, ConstView a, ConstView b, View out);
/// out += transpose(a) * b
void add_gemm_tn(GemmShape shape, ConstView a, ConstView b, View out);
/// Replaces the lower triangle of `matrix` with its Cholesky factor. Returns false if the matrix is
/// not positive definite.
bool cholesky(int64_t size, View matrix);
/// rows = rows * inverse(transpose(lower))
void solve_triangular(int64_t count, int64_t size, ConstView lower, View rows);

/// Returns the address space that OpenBLAS maps: its code, and a buffer for each calling thread.
/// Little of each buffer becomes resident. The address space still matters, because OpenBLAS
/// retries forever if it cannot map a buffer.
constexpr uint64_t mapped_bytes(int threads) {
  return (40 + uint64_t{128} * threads) << 20;
}
/// Loads OpenBLAS, or throws IoError.
void load();
/// Returns the version of OpenBLAS and the kernels it chose, or the reason it does not load.
std::string summary();

}  // namespace shardfit::blas
