// The ABI between the program and its MPI plug-in. A run without `mpirun` or `srun` never loads the
// plug-in, or MPI's libraries. Each function makes a few MPI calls and never throws.
#pragma once

#include <cstddef>

namespace shardfit::mpi {

/// Storage for the `MPI_Request` of any MPI implementation.
struct Request {
  alignas(8) std::byte handle[8] = {};
};

/// Only one thread at a time may call the library. Each function returns null or an error message.
class Library {
 public:
  static constexpr int kAnyRank = -1;

  // These two block until every rank has called them.
  virtual const char* start(int* rank, int* size) = 0;
  virtual const char* finish() = 0;

  /// If `request` is null, completion is never reported, so `bytes` must stay valid forever.
  virtual const char* begin_send(int to, int tag, const void* bytes, int count,
                                 Request* request) = 0;
  virtual const char* begin_receive(int from, int tag, void* bytes, int max_count,
                                    Request* request) = 0;
  virtual const char* test(Request* request, bool* done) = 0;
  virtual const char* cancel(Request* request) = 0;

 protected:
  ~Library() = default;
};

}  // namespace shardfit::mpi

/// `version` is a digest of this header. Returns null if the plug-in was built with another one.
extern "C" [[gnu::visibility("default")]] shardfit::mpi::Library* shardfit_mpi(const char* version);
