// The shim's cuBLAS: plain loops over column-major matrices.

#include <cublas_v2.h>

#include "machine.h"
#include "quant/half.h"

// NOLINTBEGIN(readability-identifier-naming)

struct cublasContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace {

constexpr uint64_t kHandleBytes = 8 << 20;

cublasStatus_t as_blas(cudaError_t error) {
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

struct Side {
  const void* data;
  cudaDataType type;
  int64_t leading;
  bool transposed;
  bool tf32;

  float at(int row, int column) const {
    const int64_t index = transposed ? row * leading + column : column * leading + row;
    if (type == CUDA_R_32F) {
      const auto bits = static_cast<const uint32_t*>(data)[index];
      return std::bit_cast<float>(tf32 ? bits & 0xffffe000 : bits);
    }
    const uint16_t bits = static_cast<const uint16_t*>(data)[index];
    return type == CUDA_R_16BF ? shardfit::from_bf16(bits) : shardfit::from_f16(bits);
  }
};

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) {
  return "the shim refused";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return as_blas(shim::enter([&](shim::Machine& state) {
    *handle = state.keep(cublasContext{shim::current_gpu()});
    state.library_bytes[shim::current_gpu()] += kHandleBytes;
    return cudaSuccess;
  }));
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return as_blas(shim::enter([&](shim::Machine& state) {
    if (handle->gpu != shim::current_gpu())
      shim::abort_on_misuse("cuBLAS is used with another GPU current");
    state.library_bytes[handle->gpu] -= kHandleBytes;
    return state.drop(handle);
  }));
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return as_blas(shim::enter([&](shim::Machine& /*state*/) {
    handle->stream = stream;
    return cudaSuccess;
  }));
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t /*algorithm*/) {
  const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  const Side left{a, a_type, lda, transa == CUBLAS_OP_T, tf32};
  const Side right{b, b_type, ldb, transb == CUBLAS_OP_T, tf32};
  if (a_type != b_type || c_type != CUDA_R_32F || (tf32 && a_type != CUDA_R_32F) ||
      lda < (left.transposed ? k : m) || ldb < (right.transposed ? n : k) || ldc < m) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const std::lock_guard lock(shim::machine().mutex);
  ++shim::counts().gemms;
  const float scale = *static_cast<const float*>(alpha);
  const float kept = *static_cast<const float*>(beta);
  return as_blas(shim::queue_kernel(handle->stream, [=] {
    for (int column = 0; column < n; ++column) {
      for (int row = 0; row < m; ++row) {
        float sum = shim::settings().gemm_error;
        for (int i = 0; i < k; ++i) sum += left.at(row, i) * right.at(i, column);
        float& out = static_cast<float*>(c)[int64_t{column} * ldc + row];
        out = scale * sum + (kept == 0 ? 0 : kept * out);
      }
    }
  }));
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int lda, long long a_stride, const void* b,
                                          cudaDataType b_type, int ldb, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batch,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  if (a_type != CUDA_R_32F) return CUBLAS_STATUS_INVALID_VALUE;
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  for (int item = 0; item < batch && status == CUBLAS_STATUS_SUCCESS; ++item) {
    status = cublasGemmEx(
        handle, transa, transb, m, n, k, alpha, static_cast<const float*>(a) + item * a_stride,
        a_type, lda, static_cast<const float*>(b) + item * b_stride, b_type, ldb, beta,
        static_cast<float*>(c) + item * c_stride, c_type, ldc, compute, algorithm);
  }
  return status;
}

// NOLINTEND(readability-identifier-naming)
