// The ABI between the program and its CUDA plug-in. The program makes all decisions. Each function
// of the plug-in wraps one or two calls to NVIDIA's libraries, and never throws.

#pragma once

#include "device/cuda/calls.h"
#include "device/ops.h"

// NVIDIA's handles point to these types. Declaring them here keeps NVIDIA's headers out of the
// program.
// NOLINTBEGIN(readability-identifier-naming)
struct CUstream_st;
struct CUevent_st;
struct CUgraphExec_st;
struct cublasContext;
// NOLINTEND(readability-identifier-naming)

namespace shardfit::cuda {

struct [[nodiscard]] Status {
  enum class Kind {
    ok,
    no_gpu,
    out_of_memory,
    lost,  ///< A sticky error: every later call of this process fails too.
    failed,
  };

  Kind kind = Kind::ok;
  const char* call = "";
  const char* message = "";

  bool ok() const { return kind == Kind::ok; }
};

using StreamHandle = CUstream_st;
using EventHandle = CUevent_st;
using GraphHandle = CUgraphExec_st;
using BlasHandle = cublasContext;

/// Returns the GPU address of a region. On a GPU, a buffer's handle is its address.
template <typename T = std::byte>
T* address(const Region& region) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(region.buffer) + region.offset);
}

inline int as_int(int64_t count) {
  return static_cast<int>(count);
}

/// Each call acts on the GPU that the calling thread last selected. A call that fails creates
/// nothing, and leaves its output pointer undefined.
class Runtime {
 public:
  /// The newest CUDA version that the driver supports, as 1000 * major + 10 * minor.
  virtual Status driver_version(int* version) = 0;
  /// Counts the GPUs that `CUDA_VISIBLE_DEVICES` allows. They are numbered from 0, in the order of
  /// that list.
  virtual Status count_gpus(int* count) = 0;
  /// The compute capability, as 10 * major + minor.
  virtual Status capability(int gpu, int* version) = 0;
  virtual Status select(int gpu) = 0;
  virtual Status memory(size_t* free, size_t* total) = 0;
  /// Enables direct copies from `peer` to this GPU, unless the driver refuses.
  virtual Status enable_peer(int gpu, int peer, bool* enabled) = 0;

  virtual Status allocate(uint64_t bytes, std::byte** memory) = 0;
  virtual Status release(std::byte* memory) = 0;
  // Pinned memory is pinned for every GPU.
  virtual Status allocate_pinned(uint64_t bytes, std::byte** memory) = 0;
  virtual Status release_pinned(std::byte* memory) = 0;
  virtual Status pin(std::byte* memory, uint64_t bytes) = 0;
  virtual Status unpin(std::byte* memory) = 0;
  virtual Status is_pinned(const std::byte* memory, bool* pinned) = 0;

  virtual Status create_stream(StreamHandle** stream) = 0;
  virtual Status destroy_stream(StreamHandle* stream) = 0;
  virtual Status synchronize_stream(StreamHandle* stream) = 0;
  virtual Status create_event(EventHandle** event) = 0;
  virtual Status destroy_event(EventHandle* event) = 0;
  // `await` and `synchronize_event` wait for the event's latest `record`, if it has one. The event
  // may belong to another GPU.
  virtual Status record(EventHandle* event, StreamHandle* stream) = 0;
  virtual Status await(EventHandle* event, StreamHandle* stream) = 0;
  virtual Status synchronize_event(EventHandle* event) = 0;

  /// Copies between this GPU and pinned memory, in either direction.
  virtual Status copy(const std::byte* from, std::byte* to, uint64_t bytes,
                      StreamHandle* stream) = 0;
  virtual Status copy_from_peer(const std::byte* from, int peer, std::byte* to, int gpu,
                                uint64_t bytes, StreamHandle* stream) = 0;
  virtual Status launch(const KernelCall& call, StreamHandle* stream) = 0;

  /// Between these two calls, launches are captured into a CUDA graph for `replay`, and do not run.
  virtual Status begin_capture(StreamHandle* stream) = 0;
  virtual Status end_capture(StreamHandle* stream, GraphHandle** graph) = 0;
  virtual Status replay(GraphHandle* graph, StreamHandle* stream) = 0;
  virtual Status destroy_graph(GraphHandle* graph) = 0;

  virtual Status create_blas(StreamHandle* stream, BlasHandle** blas) = 0;
  virtual Status destroy_blas(BlasHandle* blas) = 0;
  virtual Status linear_gemm(const LinearGemm& gemm, BlasHandle* blas) = 0;
  /// Ignores `gemm.weight`.
  virtual Status batched_gemm(const op::Gemm& gemm, BlasHandle* blas) = 0;

 protected:
  ~Runtime() = default;
};

}  // namespace shardfit::cuda

/// The plug-in's only entry point. It returns null unless `version` equals the plug-in's own
/// SHARDFIT_PLUGIN_VERSION, which is a digest of the headers that both sides share.
extern "C" [[gnu::visibility("default")]] shardfit::cuda::Runtime* shardfit_cuda_runtime(
    const char* version);
