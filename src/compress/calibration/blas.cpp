#include "compress/calibration/blas.h"

#include <cblas.h>
#include <dlfcn.h>
#include <f77blas.h>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::blas {
namespace {

class Library {
  void* handle_ = ::dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);

  template <typename Function>
  Function* find(const char* name) const {
    void* found = handle_ == nullptr ? nullptr : ::dlsym(handle_, name);
    if (found != nullptr) return reinterpret_cast<Function*>(found);
    fail<IoError>("calibration needs OpenBLAS, which does not load ({})", printable(::dlerror()));
  }

 public:
  Library() { find<decltype(openblas_set_num_threads)>("openblas_set_num_threads")(1); }

  decltype(&cblas_sgemm) gemm = find<decltype(cblas_sgemm)>("cblas_sgemm");
  decltype(&cblas_strsm) trsm = find<decltype(cblas_strsm)>("cblas_strsm");
  decltype(&spotrf_) potrf = find<decltype(spotrf_)>("spotrf_");
  decltype(&openblas_get_config) config =
      find<decltype(openblas_get_config)>("openblas_get_config");
};

const Library& library() {
  static const Library opened;
  return opened;
}

blasint to_blasint(int64_t size) {
  return static_cast<blasint>(size);
}

void add_gemm(CBLAS_TRANSPOSE transpose_a, CBLAS_TRANSPOSE transpose_b, GemmShape shape,
              float alpha, ConstView a, ConstView b, View out) {
  library().gemm(CblasRowMajor, transpose_a, transpose_b, to_blasint(shape.m), to_blasint(shape.n),
                 to_blasint(shape.k), alpha, a.data, to_blasint(a.stride), b.data,
                 to_blasint(b.stride), 1, out.data, to_blasint(out.stride));
}

}  // namespace

void add_gemm_nt(GemmShape shape, float alpha, ConstView a, ConstView b, View out) {
  add_gemm(CblasNoTrans, CblasTrans, shape, alpha, a, b, out);
}

void add_gemm_tn(GemmShape shape, ConstView a, ConstView b, View out) {
  add_gemm(CblasTrans, CblasNoTrans, shape, 1, a, b, out);
}

bool cholesky(int64_t size, View matrix) {
  char triangle = 'U';  // LAPACK is column-major, so its upper triangle is our lower one.
  blasint order = to_blasint(size);
  blasint stride = to_blasint(matrix.stride);
  blasint info = 0;
  library().potrf(&triangle, &order, matrix.data, &stride, &info);
  return info == 0;
}

void solve_triangular(int64_t count, int64_t size, ConstView lower, View rows) {
  library().trsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, to_blasint(count),
                 to_blasint(size), 1, lower.data, to_blasint(lower.stride), rows.data,
                 to_blasint(rows.stride));
}

void load() {
  library();
}

std::string summary() {
  try {
    return library().config();
  } catch (const IoError& error) {
    return error.what();
  }
}

}  // namespace shardfit::blas
