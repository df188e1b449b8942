// The ABI between the program and its NCCL plug-in. Each function makes one NCCL call, on the GPU
// that its thread last selected. No function blocks or throws.
#pragma once

#include <cstddef>

namespace shardfit::nccl {

struct [[nodiscard]] Status {
  const char* error_message = nullptr;
  bool in_progress = false;  ///< If true, only `poll` and `abort` may be called next.
};

/// An `ncclUniqueId`, by which the ranks of one NCCL communicator find each other.
struct Id {
  std::byte bytes[128] = {};
};

/// Opaque. A pointer to it is an `ncclComm_t`.
struct Comm;

class Library {
 public:
  virtual Status make_id(Id* id) = 0;
  virtual Status connect(const Id& id, int rank, int size, Comm** created) = 0;
  /// Returns the status of the last call and of the work that it queued.
  virtual Status poll(Comm* comm) = 0;
  /// Stops the communicator's kernels, even those that wait for a peer, and frees it.
  virtual Status abort(Comm* comm) = 0;

  // These queue their work in a CUDA stream.
  virtual Status all_reduce(Comm* comm, const float* in, float* out, size_t count,
                            void* stream) = 0;
  virtual Status send(Comm* comm, int to, const float* in, size_t count, void* stream) = 0;
  virtual Status receive(Comm* comm, int from, float* out, size_t count, void* stream) = 0;

 protected:
  ~Library() = default;
};

}  // namespace shardfit::nccl

/// `version` is a digest of this header. Returns null if the plug-in was built with another one.
extern "C" [[gnu::visibility("default")]] shardfit::nccl::Library* shardfit_nccl(
    const char* version);
