#include "calibrate/blas.h"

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

blasint small(int64_t size) {
  return static_cast<blasint>(size);
}

void multiply(CBLAS_TRANSPOSE of_a, CBLAS_TRANSPOSE of_b, Shape shape, float factor, In a, In b,
              Out out) {
  library().gemm(CblasRowMajor, of_a, of_b, small(shape.rows), small(shape.columns),
                 small(shape.depth), factor, a.data, small(a.stride), b.data, small(b.stride), 1,
                 out.data, small(out.stride));
}

}  // namespace

void add_row_products(Shape shape, float factor, In a, In b, Out out) {
  multiply(CblasNoTrans, CblasTrans, shape, factor, a, b, out);
}

void add_column_products(Shape shape, In a, In b, Out out) {
  multiply(CblasTrans, CblasNoTrans, shape, 1, a, b, out);
}

bool factor_lower(int64_t size, Out matrix) {
  char triangle = 'U';  // LAPACK is column-major, so its upper triangle is our lower one.
  blasint order = small(size);
  blasint stride = small(matrix.stride);
  blasint trouble = 0;
  library().potrf(&triangle, &order, matrix.data, &stride, &trouble);
  return trouble == 0;
}

void divide_by_lower(int64_t count, int64_t size, In lower, Out rows) {
  library().trsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, small(count),
                 small(size), 1, lower.data, small(lower.stride), rows.data, small(rows.stride));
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
