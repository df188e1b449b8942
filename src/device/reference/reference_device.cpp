#include "device/reference/reference_device.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

#include "device/checksum.h"
#include "device/host_device.h"
#include "device/reference/kernels.h"

namespace shardfit {
namespace {

constexpr int kNanByte = 0xff;  // Bytes of 0xff form a NaN in f32, f16 and bf16.

class ThreadQueue final : public Timeline {
 public:
  explicit ThreadQueue(std::optional<uint32_t> stress_seed)
      : thread_([this, stress_seed] { serve(stress_seed); }) {}

  ~ThreadQueue() override {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++pushed_;
    changed_.notify_all();
  }

  Event record() {
    const std::lock_guard lock(mutex_);
    return {this, pushed_};
  }

  void wait(uint64_t mark) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= mark; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void serve(std::optional<uint32_t> stress_seed) {
    std::minstd_rand random(stress_seed.value_or(0));
    for (std::unique_lock lock(mutex_);; ++finished_, changed_.notify_all()) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      if (!task) return;
      if (error_) continue;

      lock.unlock();
      if (stress_seed && random() % 8 == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
      }
      std::exception_ptr error;
      try {
        task();
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = std::move(error);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // An empty task stops the thread.
  uint64_t pushed_ = 0;
  uint64_t finished_ = 0;
  std::exception_ptr error_;
  std::thread thread_;
};

struct ReferenceProgram final : Program {
  std::vector<Op> ops;
  CallRegions call;
};

class ReferenceDevice final : public HostDevice {
 public:
  explicit ReferenceDevice(std::optional<uint32_t> stress_seed)
      : poisons_(stress_seed.has_value()),
        compute_(stress_seed),
        copy_(stress_seed ? std::optional(~*stress_seed) : std::nullopt) {}

  Buffer allocate(uint64_t bytes, uint64_t dense_bytes) override {
    const std::span<std::byte> memory = map(bytes, dense_bytes);
    if (poisons_) std::memset(memory.data(), kNanByte, memory.size());
    return host_buffer(memory.data());
  }

  std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) override {
    auto program = std::make_unique<ReferenceProgram>();
    program->ops = std::move(ops);
    program->call = call;
    return program;
  }

  void run(Program& program, const Launch& launch) override {
    compute_.push([this, prepared = &static_cast<ReferenceProgram&>(program), launch] {
      for (const Op& operation : prepared->ops) {
        reference::run(operation, {prepared->call, launch});
        if (const auto* dead = std::get_if<op::Discard>(&operation); dead != nullptr && poisons_) {
          std::memset(host_address(dead->region), kNanByte, dead->region.bytes);
        }
      }
    });
  }

  void upload(std::span<const std::byte> from, const Region& to) override {
    compute_.push([=] { std::ranges::copy(from, host_address(to)); });
  }

  void download(const Region& from, std::span<std::byte> to) override {
    compute_.push([=] { std::copy_n(host_address(from), to.size(), to.begin()); });
  }

  void scan(const Region& region) override {
    compute_.push([region] {
      const volatile uint64_t* words = host_address<uint64_t>(region);
      for (size_t i = 0; i < region.bytes / sizeof(uint64_t); ++i) static_cast<void>(words[i] + 0);
    });
  }

  void add_checksum(const Region& region, uint64_t factor, const Region& total) override {
    compute_.push([=] { *host_address<uint64_t>(total) += factor * checksum(host_bytes(region)); });
  }

  void read(const File& file, uint64_t offset, const Region& to) override {
    copy_.push([&file, offset, to] { file.read_at(offset, {host_address(to), to.bytes}); });
  }

  void copy(Device& source, const Region& from, const Region& to) override {
    copy_.push([&source, from, to] { copy_sync(source, from, to); });
  }

  Event record(Queue queue) override { return queue_of(queue).record(); }

  void await(Queue queue, const Event& event) override {
    queue_of(queue).push([event] { event.wait(); });
  }

 private:
  ThreadQueue& queue_of(Queue queue) { return queue == Queue::compute ? compute_ : copy_; }

  bool poisons_;
  ThreadQueue compute_;
  ThreadQueue copy_;
};

}  // namespace

std::unique_ptr<Device> make_reference_device(std::optional<uint32_t> stress_seed) {
  return std::make_unique<ReferenceDevice>(stress_seed);
}

}  // namespace shardfit
