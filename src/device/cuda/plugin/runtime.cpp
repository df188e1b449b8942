// Implements the CUDA plug-in's `Runtime` with the CUDA runtime API and cuBLAS.

#include "device/cuda/runtime.h"

#include <cublas_v2.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "device/cuda/plugin/launch.h"

namespace shardfit::cuda {
namespace {

// Sticky errors: those after which driver_types.h says that the process must end, plus two hardware
// failures. Newer toolkits add the numbers 226 (contained), 721 (tensor memory leak) and 810 (MPS
// client terminated).
constexpr int kSticky[] = {cudaErrorIllegalAddress,
                           cudaErrorLaunchTimeout,
                           cudaErrorAssert,
                           cudaErrorHardwareStackError,
                           cudaErrorIllegalInstruction,
                           cudaErrorMisalignedAddress,
                           cudaErrorInvalidAddressSpace,
                           cudaErrorInvalidPc,
                           cudaErrorLaunchFailure,
                           cudaErrorExternalDevice,
                           cudaErrorECCUncorrectable,
                           cudaErrorNvlinkUncorrectable,
                           226,
                           721,
                           810};

Status status_of(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return {};
  static_cast<void>(cudaGetLastError());  // Clear the error, or cuBLAS would report it as its own.
  const Status::Kind kind = std::ranges::count(kSticky, error) > 0 ? Status::Kind::lost
                            : error == cudaErrorMemoryAllocation   ? Status::Kind::out_of_memory
                            : error == cudaErrorNoDevice           ? Status::Kind::no_gpu
                                                                   : Status::Kind::failed;
  return {kind, call, cudaGetErrorString(error)};
}

#define CHECKED(function, ...) status_of(function(__VA_ARGS__), #function)

// cuBLAS has no status for a sticky error, but the CUDA runtime reports it again.
Status status_of(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return {};
  const Status cause = status_of(cudaDeviceSynchronize(), call);
  if (cause.kind == Status::Kind::lost) return cause;
  return {status == CUBLAS_STATUS_ALLOC_FAILED ? Status::Kind::out_of_memory : Status::Kind::failed,
          call, cublasGetStatusString(status)};
}

class NvidiaRuntime final : public Runtime {
 public:
  Status driver_version(int* version) override { return CHECKED(cudaDriverGetVersion, version); }
  Status count_gpus(int* count) override { return CHECKED(cudaGetDeviceCount, count); }

  Status capability(int gpu, int* version) override {
    int major = 0;
    int minor = 0;
    Status status = CHECKED(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, gpu);
    if (status.ok()) {
      status = CHECKED(cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, gpu);
    }
    *version = 10 * major + minor;
    return status;
  }

  Status select(int gpu) override { return CHECKED(cudaSetDevice, gpu); }
  Status memory(size_t* free, size_t* total) override {
    return CHECKED(cudaMemGetInfo, free, total);
  }

  Status enable_peer(int gpu, int peer, bool* enabled) override {
    int able = 0;
    *enabled = false;
    if (gpu == peer) return {};
    const Status asked = CHECKED(cudaDeviceCanAccessPeer, &able, gpu, peer);
    if (!asked.ok() || able == 0) return asked;
    const cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
    const Status status = status_of(error, "cudaDeviceEnablePeerAccess");
    *enabled = status.ok() || error == cudaErrorPeerAccessAlreadyEnabled;
    return status.kind == Status::Kind::lost ? status : Status();
  }

  Status allocate(uint64_t bytes, std::byte** memory) override {
    return CHECKED(cudaMalloc, reinterpret_cast<void**>(memory), bytes);
  }
  Status release(std::byte* memory) override { return CHECKED(cudaFree, memory); }

  Status allocate_pinned(uint64_t bytes, std::byte** memory) override {
    return CHECKED(cudaHostAlloc, reinterpret_cast<void**>(memory), bytes, cudaHostAllocPortable);
  }
  Status release_pinned(std::byte* memory) override { return CHECKED(cudaFreeHost, memory); }

  Status pin(std::byte* memory, uint64_t bytes) override {
    return CHECKED(cudaHostRegister, memory, bytes, cudaHostRegisterPortable);
  }
  Status unpin(std::byte* memory) override { return CHECKED(cudaHostUnregister, memory); }

  Status is_pinned(const std::byte* memory, bool* pinned) override {
    cudaPointerAttributes attributes{};
    const Status status = CHECKED(cudaPointerGetAttributes, &attributes, memory);
    *pinned = attributes.type == cudaMemoryTypeHost;
    return status;
  }

  Status create_stream(StreamHandle** stream) override {
    return CHECKED(cudaStreamCreateWithFlags, stream, cudaStreamNonBlocking);
  }
  Status destroy_stream(StreamHandle* stream) override {
    return CHECKED(cudaStreamDestroy, stream);
  }
  Status synchronize_stream(StreamHandle* stream) override {
    return CHECKED(cudaStreamSynchronize, stream);
  }

  Status create_event(EventHandle** event) override {
    return CHECKED(cudaEventCreateWithFlags, event, cudaEventDisableTiming);
  }
  Status destroy_event(EventHandle* event) override { return CHECKED(cudaEventDestroy, event); }
  Status record(EventHandle* event, StreamHandle* stream) override {
    return CHECKED(cudaEventRecord, event, stream);
  }
  Status await(EventHandle* event, StreamHandle* stream) override {
    return CHECKED(cudaStreamWaitEvent, stream, event, 0);
  }
  Status synchronize_event(EventHandle* event) override {
    return CHECKED(cudaEventSynchronize, event);
  }

  Status copy(const std::byte* from, std::byte* to, uint64_t bytes, StreamHandle* stream) override {
    return CHECKED(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, stream);
  }
  Status copy_from_peer(const std::byte* from, int peer, std::byte* to, int gpu, uint64_t bytes,
                        StreamHandle* stream) override {
    return CHECKED(cudaMemcpyPeerAsync, to, gpu, from, peer, bytes, stream);
  }
  Status launch(const KernelCall& call, StreamHandle* stream) override {
    const auto start = [&](const auto& arguments) { return cuda::launch(arguments, stream); };
    return status_of(std::visit(start, call), "cudaLaunchKernelEx");
  }

  // Only this thread is restricted by the capture, so other threads may go on using CUDA.
  Status begin_capture(StreamHandle* stream) override {
    return CHECKED(cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal);
  }
  Status end_capture(StreamHandle* stream, GraphHandle** graph) override {
    cudaGraph_t captured = nullptr;
    const Status ended = CHECKED(cudaStreamEndCapture, stream, &captured);
    if (!ended.ok()) return ended;
    const Status made = CHECKED(cudaGraphInstantiateWithFlags, graph, captured, 0);
    const Status destroyed = CHECKED(cudaGraphDestroy, captured);
    if (made.ok() && !destroyed.ok()) static_cast<void>(destroy_graph(*graph));
    return made.ok() ? destroyed : made;
  }
  Status replay(GraphHandle* graph, StreamHandle* stream) override {
    return CHECKED(cudaGraphLaunch, graph, stream);
  }
  Status destroy_graph(GraphHandle* graph) override { return CHECKED(cudaGraphExecDestroy, graph); }

  Status create_blas(StreamHandle* stream, BlasHandle** blas) override {
    if (const Status made = CHECKED(cublasCreate, blas); !made.ok()) return made;
    const Status bound = CHECKED(cublasSetStream, *blas, stream);
    if (!bound.ok()) static_cast<void>(destroy_blas(*blas));
    return bound;
  }
  Status destroy_blas(BlasHandle* blas) override { return CHECKED(cublasDestroy, blas); }

  // cuBLAS is column-major, so it sees each of our matrices as transposed.
  Status linear_gemm(const LinearGemm& gemm, BlasHandle* blas) override {
    const float one = 1;
    const float zero = 0;
    const cudaDataType type = gemm.encoding == Encoding::f32   ? CUDA_R_32F
                              : gemm.encoding == Encoding::f16 ? CUDA_R_16F
                                                               : CUDA_R_16BF;
    const cublasComputeType_t sums = type == CUDA_R_32F && gemm.quantize_activations
                                         ? CUBLAS_COMPUTE_32F_FAST_TF32
                                         : CUBLAS_COMPUTE_32F;
    return CHECKED(cublasGemmEx, blas, CUBLAS_OP_T, CUBLAS_OP_N, gemm.outputs, gemm.rows,
                   gemm.columns, &one, gemm.weights, type, gemm.columns, gemm.in, type,
                   gemm.columns, &zero, gemm.out, CUDA_R_32F, gemm.stride, sums,
                   CUBLAS_GEMM_DEFAULT);
  }

  Status batched_gemm(const op::Gemm& gemm, BlasHandle* blas) override {
    const float one = 1;
    const float beta = gemm.accumulate ? 1 : 0;
    const auto& [left, right, out] = std::tie(gemm.left, gemm.right, gemm.out);
    return CHECKED(cublasGemmStridedBatchedEx, blas, right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                   left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, as_int(gemm.n), as_int(gemm.m),
                   as_int(gemm.k), &one, address(right.region), CUDA_R_32F, as_int(right.stride),
                   right.batch_stride, address(left.region), CUDA_R_32F, as_int(left.stride),
                   left.batch_stride, &beta, address(out.region), CUDA_R_32F, as_int(out.stride),
                   out.batch_stride, as_int(gemm.batch),
                   gemm.quantize_activations ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                   CUBLAS_GEMM_DEFAULT);
  }
};

}  // namespace
}  // namespace shardfit::cuda

shardfit::cuda::Runtime* shardfit_cuda_runtime(const char* version) {
  static shardfit::cuda::NvidiaRuntime runtime;
  return std::strcmp(version, SHARDFIT_PLUGIN_VERSION) == 0 ? &runtime : nullptr;
}
