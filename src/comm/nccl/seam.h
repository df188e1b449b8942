// The ABI between the program and its NCCL plug-in. Each function makes one NCCL call, on the GPU
// that its thread last selected. No function blocks or throws.
#pragma once

#include <cstddef>

namespace shardfit::nccl {

struct [[nodiscard]] Status {
  const char* trouble = nullptr;
  bool in_progress = false;  ///< If true, only `poll` and `abort` may be called next.
};

/// An `ncclUniqueId`, by which the ranks of one NCCL communicator find each other.
struct Id {
  std::byte bytes[128] = {};
};

/// Opaque. A pointer to it is an `ncclComm_t`.
struct Communicator;

class Library {
 public:
  virtual Status make_id(Id* id) = 0;
  virtual Status connect(const Id& id, int rank, int size, Communicator** made) = 0;
  /// Returns the status of the last call and of the work that it queued.
  virtual Status poll(Communicator* communicator) = 0;
  /// Stops the communicator's kernels, even those that wait for a peer, and frees it.
  virtual Status abort(Communicator* communicator) = 0;

  // These queue their work in a CUDA stream.
  virtual Status sum(Communicator* communicator, const float* in, float* out, size_t count,
                     void* stream) = 0;
  virtual Status send(Communicator* communicator, int to, const float* in, size_t count,
                      void* stream) = 0;
  virtual Status receive(Communicator* communicator, int from, float* out, size_t count,
                         void* stream) = 0;

 protected:
  ~Library() = default;
};

}  // namespace shardfit::nccl

/// Returns null unless `version` is the digest of this file that the plug-in was built with.
extern "C" [[gnu::visibility("default")]] shardfit::nccl::Library* shardfit_nccl(
    const char* version);
