#include "device/cuda/cuda_device.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "device/cuda/program.h"
#include "device/cuda/stream.h"
#include "device/host_call.h"
#include "device/host_device.h"
#include "quant/gpu_workspace.h"
#include "shardfit/size.h"

namespace shardfit {
namespace cuda {
namespace {

constexpr uint64_t kComputeStaging = 2 * kMiB;  // Tokens on their way in, logits on their way out.
constexpr uint64_t kCopyStaging = 32 * kMiB;

struct Pinned final : PinnedMemory {
  Gpu::Owned<std::byte> memory;
};

class CudaDevice final : public Device, DeviceSampler {
 public:
  CudaDevice(const Gpu& gpu, std::shared_ptr<ThreadPool> readers)
      : gpu_(gpu),
        readers_(std::move(readers)),
        compute_(*this, kComputeStaging),
        copy_(*this, kCopyStaging),
        blas_(gpu.make(&Runtime::create_blas, &Runtime::destroy_blas, compute_.handle())) {}

  ~CudaDevice() override { drain(); }

  Buffer allocate(uint64_t bytes, uint64_t /*dense_bytes*/) override {
    const std::lock_guard lock(mutex_);
    gpu_.select();
    size_t free = 0;
    size_t total = 0;
    gpu_.check(gpu_.runtime->memory(&free, &total));
    if (bytes > free) {
      fail<IoError>(
          "the plan puts {} on cuda:{}, which has only {} free; lower --max-memory, or stop other "
          "programs on it",
          format_size(bytes), gpu_.index, format_size(free));
    }
    allocations_.push_back(gpu_.make(&Runtime::allocate, &Runtime::release, bytes));
    return Buffer{reinterpret_cast<uintptr_t>(allocations_.back().get())};
  }

  std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) override {
    return std::make_unique<GpuProgram>(ops, call);
  }

  std::unique_ptr<PinnedMemory> pin(std::span<std::byte> memory) override {
    gpu_.select();
    const Status status = gpu_.runtime->pin(memory.data(), memory.size());
    if (status.kind == Status::Kind::lost) gpu_.check(status);
    if (!status.ok()) return nullptr;
    auto pinned = std::make_unique<Pinned>();
    pinned->memory = gpu_.own(memory.data(), &Runtime::unpin);
    return pinned;
  }

  DeviceSampler* sampler() override { return this; }

  void run(Program& program, const Launch& launch) override {
    perform([&] { static_cast<GpuProgram&>(program).run(gpu_, compute_, blas_.get(), launch); });
  }

  void upload(std::span<const std::byte> from, const Region& to) override {
    perform([&] { compute_.send(from, address(to)); });
  }

  void download(const Region& from, std::span<std::byte> to) override {
    perform([&] { compute_.receive(address(from), to); });
  }

  void scan(const Region& region) override {
    perform([&] { compute_.launch(call::Scan{address(region), region.bytes}); });
  }

  void add_checksum(const Region& region, uint64_t factor, const Region& total) override {
    perform([&] {
      compute_.launch(
          call::Checksum{address(region), region.bytes, factor, address<uint64_t>(total)});
    });
  }

  void read(const File& file, uint64_t offset, const Region& to) override {
    perform([&] {
      copy_.for_each_staged_chunk(to.bytes, [&](uint64_t done, std::span<std::byte> staged) {
        parallel_read(*readers_, file, offset + done, staged);
        copy_.copy(staged.data(), address(to) + done, staged.size());
      });
    });
  }

  void copy(Device& source, const Region& from, const Region& to) override {
    perform([&] {
      auto* peer = dynamic_cast<CudaDevice*>(&source.backend());
      if (peer == nullptr) return copy_.send(host_bytes(from), address(to));
      if (!has_peer_access(peer->gpu_.index)) return copy_through_host(*peer, from, to);
      gpu_.check(gpu_.runtime->copy_from_peer(address(from), peer->gpu_.index, address(to),
                                              gpu_.index, from.bytes, copy_.handle()));
    });
  }

  Event record(Queue queue) override {
    Event event{&queue_for(queue)};
    perform([&] { event.mark = queue_for(queue).record(); });
    return event;
  }

  void await(Queue queue, const Event& event) override {
    if (const auto* other = dynamic_cast<GpuQueue*>(event.timeline)) {
      return perform([&] {
        other->owner.rethrow();
        queue_for(queue).await(*other, event.mark);
      });
    }
    // Wait outside the lock, because the other device's thread may need this device before it
    // reaches the event.
    try {
      event.wait();
    } catch (...) {
      perform([] { throw; });
    }
  }

  StreamHandle* compute_stream() {
    rethrow();
    gpu_.select();
    return compute_.handle();
  }

 private:
  struct GpuQueue final : Stream, Timeline {
    GpuQueue(CudaDevice& device, uint64_t staging_bytes)
        : Stream(device.gpu_, staging_bytes), owner(device) {}

    void wait(uint64_t mark) override {
      owner.perform([&] { owner.gpu_.check(owner.gpu_.runtime->synchronize_event(event(mark))); });
      owner.rethrow();
    }

    CudaDevice& owner;
  };

  SampleResult sample(const Region& scores, const Region& workspace, const Sampling& sampling,
                      std::span<const TokenId> penalized, double uniform) override {
    const Region tokens = workspace.part(gpu::kSampleResultBytes, penalized.size_bytes());
    upload(std::as_bytes(penalized), tokens);
    perform([&] {
      compute_.launch(call::Sample{address<float>(scores),
                                   static_cast<int>(scores.bytes / sizeof(float)), sampling,
                                   address<TokenId>(tokens), static_cast<int>(penalized.size()),
                                   uniform, address<SampleResult>(workspace)});
    });
    SampleResult result;
    download(workspace, std::as_writable_bytes(std::span(&result, 1)));
    record(Queue::compute).wait();
    return result;
  }

  GpuQueue& queue_for(Queue queue) { return queue == Queue::compute ? compute_ : copy_; }

  bool has_peer_access(int peer) {
    const auto [known, is_new] = peers_.try_emplace(peer, false);
    if (is_new) gpu_.check(gpu_.runtime->enable_peer(gpu_.index, peer, &known->second));
    return known->second;
  }

  // The source GPU copies into this device's staging memory. An event before and after that copy
  // orders it with this device's queue.
  void copy_through_host(CudaDevice& source, const Region& from, const Region& to) {
    copy_.for_each_staged_chunk(from.bytes, [&](uint64_t done, std::span<std::byte> staged) {
      uint64_t mark = copy_.record();
      source.perform([&] {
        source.copy_.await(copy_, mark);
        source.copy_.copy(address(from) + done, staged.data(), staged.size());
        mark = source.copy_.record();
      });
      source.rethrow();
      gpu_.select();
      copy_.await(source.copy_, mark);
      copy_.copy(staged.data(), address(to) + done, staged.size());
    });
  }

  /// Runs `work` with the GPU selected. The first error is saved and drains both streams, and all
  /// later work is skipped.
  template <typename Work>
  void perform(const Work& work) {
    const std::lock_guard lock(mutex_);
    if (error_) return;
    try {
      gpu_.select();
      work();
    } catch (...) {
      error_ = std::current_exception();
      drain();
    }
  }

  void rethrow() {
    const std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(error_);
  }

  // If a stream cannot be synchronized, its GPU is lost and runs nothing anyway.
  void drain() {
    for (const GpuQueue* queue : {&compute_, &copy_}) {
      static_cast<void>(gpu_.runtime->synchronize_stream(queue->handle()));
    }
  }

  Gpu gpu_;
  std::shared_ptr<ThreadPool> readers_;
  std::recursive_mutex mutex_;
  std::exception_ptr error_;
  std::vector<Gpu::Owned<std::byte>> allocations_;
  GpuQueue compute_;
  GpuQueue copy_;
  Gpu::Owned<BlasHandle> blas_;
  std::map<int, bool> peers_;
};

}  // namespace

StreamHandle* compute_stream(Device& device) {
  return dynamic_cast<CudaDevice&>(device.backend()).compute_stream();
}

}  // namespace cuda

std::unique_ptr<Device> make_cuda_device(const cuda::Gpu& gpu,
                                         std::shared_ptr<ThreadPool> readers) {
  gpu.select();
  return std::make_unique<cuda::CudaDevice>(gpu, std::move(readers));
}

}  // namespace shardfit
