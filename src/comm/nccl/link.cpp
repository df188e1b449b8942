#include "comm/nccl/link.h"

#include <chrono>
#include <future>
#include <mutex>
#include <thread>

#include "base/plugin.h"
#include "comm/nccl/seam.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/gpu.h"

namespace shardfit::nccl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// NCCL waits forever for a peer that has given up, or that is behind a broken peer-to-peer link.
constexpr auto kTrialTime = 120s;

class NcclLink final : public Link {
 public:
  NcclLink(Library& library, Transport& transport, Range group, Device& gpu)
      : library_(library),
        transport_(transport),
        group_(group),
        gpu_(gpu),
        watch_([this, ended = ended_.get_future()] {
          while (ended.wait_for(100ms) == std::future_status::timeout) watch();
        }) {}

  ~NcclLink() override {
    ended_.set_value();
    watch_.join();
    abort();
  }

  /// `ids` has one entry for each group, and then one for all ranks.
  void connect(std::span<const Id> ids) {
    const auto join = [&](Communicator*& made, const Id& id, Range ranks) {
      queue(made, [&](void* /*stream*/) {
        return library_.connect(id, static_cast<int>(transport_.rank() - ranks.begin),
                                static_cast<int>(ranks.size()), &made);
      });
    };
    if (group_.size() > 1) join(of_group_, ids[group_.begin / group_.size()], group_);
    if (group_.size() < transport_.size()) join(of_all_, ids.back(), {0, transport_.size()});
  }

  /// Checks that each kind of call completes. `CheckedCommunicator` checks the data later.
  void try_out() {
    constexpr uint64_t kBytes = 4 * kKiB;
    const Region all{gpu_.allocate(2 * kBytes, 0), 0, 2 * kBytes};
    const Region given = all.part(0, kBytes);
    const Region taken = all.part(kBytes, kBytes);
    const int rank = transport_.rank();
    const auto stride = static_cast<int>(group_.size());
    if (rank >= stride) receive(rank - stride, taken);
    if (rank + stride < transport_.size()) send(rank + stride, given);
    if (stride > 1) sum(given, taken);
    settle();
  }

  /// Lifts the startup timeout. Any later NCCL error ends the whole job.
  void trust() {
    const std::lock_guard lock(mutex_);
    is_trusted_ = true;
  }

  void sum(const Region& in, const Region& out) override {
    queue(of_group_, [&](void* stream) {
      return library_.sum(of_group_, floats(in), floats(out), in.bytes / sizeof(float), stream);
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
    const bool is_near = group_.contains(peer);
    Communicator* const& communicator = is_near ? of_group_ : of_all_;
    queue(communicator, [&](void* stream) {
      return (library_.*call)(communicator, is_near ? static_cast<int>(peer - group_.begin) : peer,
                              floats(region), region.bytes / sizeof(float), stream);
    });
  }

  template <typename Call>
  void queue(Communicator* const& communicator, const Call& call) {
    void* stream = cuda::compute_stream(gpu_);
    for (bool is_first = true;; is_first = false) {
      {
        const std::lock_guard lock(mutex_);
        rethrow();
        const Status status = is_first ? call(stream) : library_.poll(communicator);
        if (status.trouble != nullptr) fail<IoError>("NCCL has failed: {}", status.trouble);
        if (!status.in_progress) return;
      }
      std::this_thread::yield();
    }
  }

  void settle() {
    gpu_.record(Queue::compute).wait();
    const std::lock_guard lock(mutex_);
    rethrow();
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // Aborts NCCL after any failure. A kernel that waits for a dead peer would block its stream, and
  // every thread that waits for the stream.
  void watch() {
    const std::lock_guard lock(mutex_);
    if (error_) return;
    try {
      transport_.check();
      for (Communicator* communicator : {of_group_, of_all_}) {
        const char* trouble =
            communicator == nullptr ? nullptr : library_.poll(communicator).trouble;
        if (trouble != nullptr) fail<IoError>("NCCL has failed: {}", trouble);
      }
      if (!is_trusted_ && Clock::now() > born_ + kTrialTime) fail<IoError>("it does not answer");
    } catch (const Error&) {
      error_ = std::current_exception();
      // The failure is raised first, so that no rank mistakes the aborted kernels' output for a
      // result.
      if (is_trusted_) transport_.raise(Failure::of(error_, transport_.rank()));
      abort();
    }
  }

  void abort() {
    for (Communicator** communicator : {&of_group_, &of_all_}) {
      if (*communicator != nullptr) static_cast<void>(library_.abort(*communicator));
      *communicator = nullptr;
    }
  }

  Library& library_;
  Transport& transport_;
  Range group_;
  Device& gpu_;
  Clock::time_point born_ = Clock::now();

  std::mutex mutex_;
  Communicator* of_group_ = nullptr;
  Communicator* of_all_ = nullptr;
  bool is_trusted_ = false;
  std::exception_ptr error_;
  std::promise<void> ended_;
  std::thread watch_;
};

Library& open_library() {
  return open_plugin<Library>("NCCL",
                              environment("SHARDFIT_NCCL_PLUGIN").value_or("libshardfit_nccl.so"),
                              "shardfit_nccl", SHARDFIT_SEAM_VERSION, "NCCL to build and run");
}

}  // namespace

std::string absence() {
  return plugin_load_error(open_library);
}

std::unique_ptr<Link> connect(Transport& transport, Range group, Device& gpu,
                              const Reporter& reporter) {
  const auto all_succeed = [&](const auto& attempt) {
    std::string objection;
    try {
      attempt();
    } catch (const DeviceLostError&) {
      throw;
    } catch (const Error& error) {
      objection = fmt::format("on rank {}, {}", transport.rank(), error.what());
    }
    objection = transport.first_objection(objection);
    if (objection.empty()) return true;
    reporter.warn(
        fmt::format("the GPUs talk through the host, which is slower than NCCL: {}", objection));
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
      const char* trouble = is_used ? library->make_id(&ids[i]).trouble : nullptr;
      if (trouble != nullptr) fail<IoError>("NCCL has failed: {}", trouble);
    }
  };
  if (!all_succeed(open)) return nullptr;
  transport.broadcast(std::as_writable_bytes(std::span(ids)));

  auto link = std::make_unique<NcclLink>(*library, transport, group, gpu);
  if (!all_succeed([&] { link->connect(ids); })) return nullptr;
  if (!all_succeed([&] { link->try_out(); })) return nullptr;
  link->trust();
  return link;
}

}  // namespace shardfit::nccl
