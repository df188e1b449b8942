// The shim's NCCL, with threads of one process as ranks. A call stays in progress until its peers
// have made theirs.

#include <nccl.h>

#include <cstring>

#include "machine.h"

using shim::Machine;

namespace {

/// The data that a rank sends. It is valid once that rank's stream has passed `ready`.
struct Contribution {
  std::shared_ptr<std::vector<float>> values;
  shim::Mark ready;
};

struct World {
  std::map<int, int> gpus;                                                // By rank.
  std::map<std::pair<int, int>, std::deque<Contribution>> contributions;  // By sender and receiver.
};

ncclResult_t call(const std::function<ncclResult_t(Machine&)>& work) {
  ncclResult_t result = ncclSystemError;
  const std::lock_guard lock(shim::machine().mutex);
  if (!shim::settings().nccl_fails) result = work(shim::machine());
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

struct ncclComm {
  void begin(const Machine& state, const void* memory, size_t count, cudaStream_t stream) const {
    const int gpu = world->gpus.at(rank);
    if (pending) shim::abort_on_misuse("NCCL is called while its last call is in progress");
    if (shim::current_gpu() != gpu || stream->queue->gpu != gpu ||
        state.owner(memory, count * sizeof(float)) != gpu) {
      shim::abort_on_misuse("NCCL is given what is not its GPU's");
    }
    ++shim::counts().nccl_calls;
  }

  void give(Machine& state, const void* in, size_t count, int first, int end,
            cudaStream_t stream) const {
    const auto values = std::make_shared<std::vector<float>>(count);
    state.push(stream, {[=] { std::memcpy(values->data(), in, count * sizeof(float)); }});
    for (int to = first; to < end; ++to)
      world->contributions[{rank, to}].push_back({values, stream->end()});
  }

  ncclResult_t take(void* out, size_t count, int first, int end, cudaStream_t stream) {
    pending = [=, this](Machine& state) {
      for (int from = first; from < end; ++from) {
        if (world->contributions[{from, rank}].empty()) return false;
      }
      auto* sums = static_cast<float*>(out);
      state.push(stream, {[=] { std::fill_n(sums, count, shim::settings().nccl_error); }});
      for (int from = first; from < end; ++from) {
        std::deque<Contribution>& from_peer = world->contributions[{from, rank}];
        if (from_peer.front().values->size() != count)
          shim::abort_on_misuse("the ranks' counts differ");
        state.push(stream, {[sums, values = from_peer.front().values] {
                              for (size_t i = 0; i < values->size(); ++i) sums[i] += (*values)[i];
                            },
                            from_peer.front().ready});
        from_peer.pop_front();
      }
      return true;
    };
    return ncclInProgress;
  }

  std::shared_ptr<World> world;
  int rank = 0;
  int size = 0;
  std::function<bool(Machine&)> pending;  // True once it has ended.
};

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return call([&](Machine& state) {
    *id = {};
    std::memcpy(id->internal, &++state.serial, sizeof(state.serial));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  static std::map<std::string, std::weak_ptr<World>> worlds;
  if (config->blocking != 0) shim::abort_on_misuse("a communicator blocks");
  return call([&](Machine& state) {
    std::weak_ptr<World>& known = worlds[{id.internal, sizeof(id.internal)}];
    const std::shared_ptr<World> world = known.expired() ? std::make_shared<World>() : known.lock();
    known = world;
    world->gpus[rank] = shim::current_gpu();
    const auto all_have_come = [world, size](Machine& /*state*/) {
      return std::ssize(world->gpus) == size;
    };
    *comm = state.keep(ncclComm{world, rank, size, all_have_come});
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = call([&](Machine& machine) {
    if (comm->pending && comm->pending(machine)) comm->pending = nullptr;
    return comm->pending ? ncclInProgress : ncclSuccess;
  });
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(shim::machine().mutex);
  shim::machine().drop(comm);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t /*type*/,
                           ncclRedOp_t /*operation*/, ncclComm_t comm, cudaStream_t stream) {
  return call([&](Machine& state) {
    comm->begin(state, in, count, stream);
    comm->give(state, in, count, 0, comm->size, stream);
    return comm->take(out, count, 0, comm->size, stream);
  });
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t /*type*/, int to,
                      ncclComm_t comm, cudaStream_t stream) {
  return call([&](Machine& state) {
    comm->begin(state, in, count, stream);
    comm->give(state, in, count, to, to + 1, stream);
    return ncclSuccess;
  });
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t /*type*/, int from, ncclComm_t comm,
                      cudaStream_t stream) {
  return call([&](Machine& state) {
    comm->begin(state, out, count, stream);
    return comm->take(out, count, from, from + 1, stream);
  });
}

// NOLINTEND(readability-identifier-naming)
