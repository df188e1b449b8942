// The NCCL plug-in: implements `nccl::Library` with calls to NCCL.

#include <nccl.h>

#include <bit>
#include <string_view>

#include "seam.h"

namespace shardfit::nccl {
namespace {

Status status_of(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return {nullptr, result == ncclInProgress};
  return {ncclGetErrorString(result)};
}

ncclComm_t native(Communicator* communicator) {
  return reinterpret_cast<ncclComm_t>(communicator);
}

class Native final : public Library {
 public:
  Status make_id(Id* id) override {
    ncclUniqueId made{};
    const Status status = status_of(ncclGetUniqueId(&made));
    *id = std::bit_cast<Id>(made);
    return status;
  }

  Status connect(const Id& id, int rank, int size, Communicator** made) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // A call that blocks cannot be aborted.
    return status_of(ncclCommInitRankConfig(reinterpret_cast<ncclComm_t*>(made), size,
                                            std::bit_cast<ncclUniqueId>(id), rank, &config));
  }

  Status poll(Communicator* communicator) override {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(native(communicator), &state);
    return status_of(asked == ncclSuccess ? state : asked);
  }

  Status abort(Communicator* communicator) override {
    return status_of(ncclCommAbort(native(communicator)));
  }

  Status sum(Communicator* communicator, const float* in, float* out, size_t count,
             void* stream) override {
    return status_of(ncclAllReduce(in, out, count, ncclFloat32, ncclSum, native(communicator),
                                   static_cast<cudaStream_t>(stream)));
  }

  Status send(Communicator* communicator, int to, const float* in, size_t count,
              void* stream) override {
    return status_of(ncclSend(in, count, ncclFloat32, to, native(communicator),
                              static_cast<cudaStream_t>(stream)));
  }

  Status receive(Communicator* communicator, int from, float* out, size_t count,
                 void* stream) override {
    return status_of(ncclRecv(out, count, ncclFloat32, from, native(communicator),
                              static_cast<cudaStream_t>(stream)));
  }
};

}  // namespace
}  // namespace shardfit::nccl

shardfit::nccl::Library* shardfit_nccl(const char* version) {
  static shardfit::nccl::Native library;
  return std::string_view(version) == SHARDFIT_SEAM_VERSION ? &library : nullptr;
}
