// The NCCL plug-in: implements `nccl::Library` with calls to NCCL.

#include <nccl.h>

#include <bit>
#include <string_view>

#include "abi.h"

namespace shardfit::nccl {
namespace {

Status status_of(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return {nullptr, result == ncclInProgress};
  return {ncclGetErrorString(result)};
}

ncclComm_t native(Comm* comm) {
  return reinterpret_cast<ncclComm_t>(comm);
}

class NativeLibrary final : public Library {
 public:
  Status make_id(Id* id) override {
    ncclUniqueId created{};
    const Status status = status_of(ncclGetUniqueId(&created));
    *id = std::bit_cast<Id>(created);
    return status;
  }

  Status connect(const Id& id, int rank, int size, Comm** created) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // A call that blocks cannot be aborted.
    return status_of(ncclCommInitRankConfig(reinterpret_cast<ncclComm_t*>(created), size,
                                            std::bit_cast<ncclUniqueId>(id), rank, &config));
  }

  Status poll(Comm* comm) override {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(native(comm), &state);
    return status_of(asked == ncclSuccess ? state : asked);
  }

  Status abort(Comm* comm) override { return status_of(ncclCommAbort(native(comm))); }

  Status all_reduce(Comm* comm, const float* in, float* out, size_t count, void* stream) override {
    return status_of(ncclAllReduce(in, out, count, ncclFloat32, ncclSum, native(comm),
                                   static_cast<cudaStream_t>(stream)));
  }

  Status send(Comm* comm, int to, const float* in, size_t count, void* stream) override {
    return status_of(
        ncclSend(in, count, ncclFloat32, to, native(comm), static_cast<cudaStream_t>(stream)));
  }

  Status receive(Comm* comm, int from, float* out, size_t count, void* stream) override {
    return status_of(
        ncclRecv(out, count, ncclFloat32, from, native(comm), static_cast<cudaStream_t>(stream)));
  }
};

}  // namespace
}  // namespace shardfit::nccl

shardfit::nccl::Library* shardfit_nccl(const char* version) {
  static shardfit::nccl::NativeLibrary library;
  return std::string_view(version) == SHARDFIT_ABI_VERSION ? &library : nullptr;
}
