// The MPI plug-in: implements `mpi::Library` with calls to MPI.

#include <mpi.h>

#include <array>
#include <string_view>

#include "abi.h"

namespace shardfit::mpi {
namespace {

MPI_Request* native(Request* request) {
  static_assert(sizeof(MPI_Request) <= sizeof(Request));  // NOLINT(bugprone-sizeof-expression)
  return reinterpret_cast<MPI_Request*>(request->handle);
}

class NativeLibrary final : public Library {
 public:
  const char* start(int* rank, int* size) override {
    int level = 0;
    if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level) != MPI_SUCCESS) {
      return "MPI_Init_thread failed";
    }
    if (level < MPI_THREAD_SERIALIZED) return "this MPI cannot be called from two threads in turn";
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    return error_message(MPI_Comm_size(MPI_COMM_WORLD, size));
  }

  const char* finish() override { return error_message(MPI_Finalize()); }

  const char* begin_send(int to, int tag, const void* bytes, int count, Request* request) override {
    Request detached;
    MPI_Request* handle = native(request != nullptr ? request : &detached);
    const int code = MPI_Isend(bytes, count, MPI_BYTE, to, tag, MPI_COMM_WORLD, handle);
    return error_message(code == MPI_SUCCESS && request == nullptr ? MPI_Request_free(handle)
                                                                   : code);
  }

  const char* begin_receive(int from, int tag, void* bytes, int max_count,
                            Request* request) override {
    return error_message(MPI_Irecv(bytes, max_count, MPI_BYTE,
                                   from == kAnyRank ? MPI_ANY_SOURCE : from, tag, MPI_COMM_WORLD,
                                   native(request)));
  }

  const char* test(Request* request, bool* done) override {
    int flag = 0;
    const int code = MPI_Test(native(request), &flag, MPI_STATUS_IGNORE);
    *done = flag != 0;
    return error_message(code);
  }

  const char* cancel(Request* request) override {
    MPI_Cancel(native(request));
    return error_message(MPI_Request_free(native(request)));
  }

 private:
  const char* error_message(int code) {
    if (code == MPI_SUCCESS) return nullptr;
    int length = 0;
    MPI_Error_string(code, message_.data(), &length);
    return message_.data();
  }

  std::array<char, MPI_MAX_ERROR_STRING> message_{};
};

}  // namespace
}  // namespace shardfit::mpi

shardfit::mpi::Library* shardfit_mpi(const char* version) {
  static shardfit::mpi::NativeLibrary library;
  return std::string_view(version) == SHARDFIT_ABI_VERSION ? &library : nullptr;
}
