#pragma once

#include <cstddef>

/// The seam between the program and its NCCL plug-in. Each function is one call of NCCL, on the GPU
/// that its thread last selected. None blocks or throws.
namespace shardfit::nccl {

struct [[nodiscard]] Status {
  const char* trouble = nullptr;
  bool in_progress = false;  ///< Then nothing but `poll` and `abort` may follow.
};

/// By it the ranks of one communicator find each other.
struct Id {
  std::byte bytes[128] = {};
};

struct Communicator;

class Library {
 public:
  virtual Status make_id(Id* id) = 0;
  virtual Status connect(const Id& id, int rank, int size, Communicator** made) = 0;
  /// How the last call has fared, and the work that it queued.
  virtual Status poll(Communicator* communicator) = 0;
  /// Ends its kernels, even those that wait for a peer, and frees it.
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

/// Null unless `version` is the digest of this file that the plug-in was built with.
extern "C" [[gnu::visibility("default")]] shardfit::nccl::Library* shardfit_nccl(
    const char* version);
