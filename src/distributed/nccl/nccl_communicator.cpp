#include "distributed/nccl/nccl_communicator.h"

#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "base/plugin.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/gpu.h"
#include "distributed/nccl/abi.h"

namespace shardfit::nccl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// NCCL waits forever for a peer that has given up, or that is behind a broken peer-to-peer link.
constexpr auto kStartupTimeout = 120s;

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Library& library, Transport& transport, Range group, Device& gpu)
      : library_(library),
        transport_(transport),
        group_(group),
        gpu_(gpu),
        watchdog_([this, ended = ended_.get_future()] {
          while (ended.wait_for(100ms) == std::future_status::timeout) check_health();
        }) {}

  ~NcclCommunicator() override {
    ended_.set_value();
    watchdog_.join();
    abort();
  }

  /// `ids` has one entry for each group, and then one for all ranks.
  void connect(std::span<const Id> ids) {
    const auto join = [&](Comm*& created, const Id& id, Range ranks) {
      enqueue(created, [&](void* /*stream*/) {
        return library_.connect(id, static_cast<int>(transport_.rank() - ranks.begin),
                                static_cast<int>(ranks.size()), &created);
      });
    };
    if (group_.size() > 1) join(group_comm_, ids[group_.begin / group_.size()], group_);
    if (group_.size() < transport_.size()) join(world_comm_, ids.back(), {0, transport_.size()});
  }

  /// Checks that each kind of call completes. `CheckedCommunicator` checks the data later.
  void smoke_test() {
    constexpr uint64_t kBytes = 4 * kKiB;
    const Region all{gpu_.allocate(2 * kBytes, 0), 0, 2 * kBytes};
    const Region input = all.part(0, kBytes);
    const Region output = all.part(kBytes, kBytes);
    const int rank = transport_.rank();
    const auto stride = static_cast<int>(group_.size());
    if (rank >= stride) receive(rank - stride, output);
    if (rank + stride < transport_.size()) send(rank + stride, input);
    if (stride > 1) all_reduce(input, output);
    gpu_.record(Queue::compute).wait();
    const std::lock_guard lock(mutex_);
    rethrow();
  }

  /// Lifts the startup timeout. Any later NCCL error ends the whole job.
  void mark_ready() {
    const std::lock_guard lock(mutex_);
    is_ready_ = true;
  }

  void all_reduce(const Region& in, const Region& out) override {
    enqueue(group_comm_, [&](void* stream) {
      return library_.all_reduce(group_comm_, floats(in), floats(out), in.bytes / sizeof(float),
                                 stream);
    });
  }

  void send(int to, const Region& region) override { exchange(&Library::send, to, region); }
  void receive(int from, const Region& region) override {
    exchange(&Library::receive, from, region);
  }

 private:
  static float* floats(const Region& region) { return cuda::address<float>(region); }

  template <typename Call>
  void exchange(Call call, int peer, const Region& region) {
    const bool is_in_group = group_.contains(peer);
    Comm* const& comm = is_in_group ? group_comm_ : world_comm_;
    enqueue(comm, [&](void* stream) {
      return (library_.*call)(comm, is_in_group ? static_cast<int>(peer - group_.begin) : peer,
                              floats(region), region.bytes / sizeof(float), stream);
    });
  }

  template <typename Call>
  void enqueue(Comm* const& comm, const Call& call) {
    void* stream = cuda::compute_stream(gpu_);
    for (bool is_first = true;; is_first = false) {
      {
        const std::lock_guard lock(mutex_);
        rethrow();
        const Status status = is_first ? call(stream) : library_.poll(comm);
        if (status.error_message != nullptr)
          fail<IoError>("NCCL has failed: {}", status.error_message);
        if (!status.in_progress) return;
      }
      std::this_thread::yield();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // Aborts NCCL after any failure. A kernel that waits for a dead peer would block its stream, and
  // every thread that waits for the stream.
  void check_health() {
    const std::lock_guard lock(mutex_);
    if (error_) return;
    try {
      transport_.check();
      for (Comm* comm : {group_comm_, world_comm_}) {
        const char* error_message = comm == nullptr ? nullptr : library_.poll(comm).error_message;
        if (error_message != nullptr) fail<IoError>("NCCL has failed: {}", error_message);
      }
      if (!is_ready_ && Clock::now() > created_at_ + kStartupTimeout)
        fail<IoError>("it does not answer");
    } catch (const Error&) {
      error_ = std::current_exception();
      // The failure is raised first, so that no rank mistakes the aborted kernels' output for a
      // result.
      if (is_ready_) transport_.raise(Failure::of(error_, transport_.rank()));
      abort();
    }
  }

  void abort() {
    for (Comm** comm : {&group_comm_, &world_comm_}) {
      if (*comm != nullptr) static_cast<void>(library_.abort(*comm));
      *comm = nullptr;
    }
  }

  Library& library_;
  Transport& transport_;
  Range group_;
  Device& gpu_;
  Clock::time_point created_at_ = Clock::now();

  std::mutex mutex_;
  Comm* group_comm_ = nullptr;
  Comm* world_comm_ = nullptr;
  bool is_ready_ = false;
  std::exception_ptr error_;
  std::promise<void> ended_;
  std::thread watchdog_;
};

Library& open_library() {
  return open_plugin<Library>("NCCL",
                              environment("SHARDFIT_NCCL_PLUGIN").value_or("libshardfit_nccl.so"),
                              "shardfit_nccl", SHARDFIT_ABI_VERSION, "NCCL to build and run");
}

}  // namespace

std::string unavailable_reason() {
  return plugin_load_error(open_library);
}

std::unique_ptr<Communicator> connect(Transport& transport, Range group, Device& gpu,
                                      const Reporter& reporter) {
  const auto all_succeed = [&](const auto& attempt) {
    std::string reason;
    try {
      attempt();
    } catch (const DeviceLostError&) {
      throw;
    } catch (const Error& error) {
      reason = fmt::format("on rank {}, {}", transport.rank(), error.what());
    }
    reason = transport.first_error(reason);
    if (reason.empty()) return true;
    reporter.warn(fmt::format(
        "the GPUs communicate through the host, which is slower than NCCL: {}", reason));
    return false;
  };

  Library* library = nullptr;
  std::vector<Id> ids(transport.size() / group.size() + 1);
  const auto open = [&] {
    library = &open_library();
    if (transport.rank() != 0) return;
    for (size_t i = 0; i < ids.size(); ++i) {
      // An unused id would leave an NCCL thread listening.
      const bool is_used = i + 1 < ids.size() ? group.size() > 1 : ids.size() > 2;
      const char* error_message = is_used ? library->make_id(&ids[i]).error_message : nullptr;
      if (error_message != nullptr) fail<IoError>("NCCL has failed: {}", error_message);
    }
  };
  if (!all_succeed(open)) return nullptr;
  transport.broadcast(std::as_writable_bytes(std::span(ids)));

  auto communicator = std::make_unique<NcclCommunicator>(*library, transport, group, gpu);
  if (!all_succeed([&] { communicator->connect(ids); })) return nullptr;
  if (!all_succeed([&] { communicator->smoke_test(); })) return nullptr;
  communicator->mark_ready();
  return communicator;
}

}  // namespace shardfit::nccl
