#pragma once

#include <cstddef>

/// The seam between the program and its MPI plug-in, which keeps MPI's libraries out of every run
/// that has no launcher. Each function is one or two calls of MPI, and throws nothing.
namespace shardfit::mpi {

/// Room for the handle of any MPI.
struct Request {
  alignas(8) std::byte handle[8] = {};
};

/// One thread at a time may call it. Each function returns null, or what has gone wrong.
class Library {
 public:
  static constexpr int kAnyRank = -1;

  // These two block until every rank has called them.
  virtual const char* start(int* rank, int* size) = 0;
  virtual const char* finish() = 0;

  /// Without a request, nobody learns when it is done, so the bytes must stay for good.
  virtual const char* begin_send(int to, int tag, const void* bytes, int count,
                                 Request* request) = 0;
  virtual const char* begin_receive(int from, int tag, void* bytes, int most, Request* request) = 0;
  virtual const char* test(Request* request, bool* done) = 0;
  virtual const char* cancel(Request* request) = 0;

 protected:
  ~Library() = default;
};

}  // namespace shardfit::mpi

/// Null unless `version` is the digest of this file that the plug-in was built with.
extern "C" [[gnu::visibility("default")]] shardfit::mpi::Library* shardfit_mpi(const char* version);
