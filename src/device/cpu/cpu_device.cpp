#include "device/cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/limits.h"
#include "base/topology.h"
#include "device/checksum.h"
#include "device/cpu/schedule.h"
#include "device/host_device.h"

namespace shardfit {
namespace {

/// Both queues are synchronous. Reads and matmuls compete for the same cores, so overlapping them
/// would gain nothing. Read-ahead keeps the disk busy.
class CpuDevice final : public HostDevice, Timeline {
 public:
  CpuDevice(const cpu::Kernels& kernels, std::shared_ptr<ThreadPool> pool, std::optional<int> node)
      : kernels_(kernels), pool_(std::move(pool)), node_(node) {}

  Buffer allocate(uint64_t bytes, uint64_t dense_bytes) override {
    const std::span<std::byte> memory = map(bytes, dense_bytes);
    if (node_) bind_memory_to_node(memory, *node_);
    // Populates the pages up front. Otherwise several workers would fault on the same huge page
    // during a read, and each would zero its own copy.
    pool_->run([&](const ThreadPool::Worker& worker) {
      const Range part = worker.share(static_cast<int64_t>(dense_bytes), kHugePage);
      ::madvise(memory.data() + part.begin, part.size(), MADV_POPULATE_WRITE);
    });
    return host_buffer(memory.data());
  }

  std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) override {
    return std::make_unique<cpu::Schedule>(kernels_, ops, call);
  }

  void run(Program& program, const Launch& launch) override {
    perform([&] { static_cast<cpu::Schedule&>(program).run(*pool_, launch); });
  }

  // Streamed weights arrive here, and one core copies hardly faster than a fast disk reads.
  void upload(std::span<const std::byte> from, const Region& to) override {
    const auto copy = [&](Range part) {
      std::copy_n(from.begin() + part.begin, part.size(), host_address(to) + part.begin);
    };
    perform([&] {
      if (from.size() < 128 * kKiB) return copy({0, std::ssize(from)});
      pool_->run([&](const ThreadPool::Worker& worker) {
        copy(worker.share(std::ssize(from), 4 * kKiB));
      });
    });
  }

  void download(const Region& from, std::span<std::byte> to) override {
    perform([&] { std::copy_n(host_address(from), to.size(), to.begin()); });
  }

  void scan(const Region& region) override {
    perform([&] {
      pool_->run([&](const ThreadPool::Worker& worker) {
        const Range part = worker.share(static_cast<int64_t>(region.bytes), 4 * kKiB);
        kernels_.scan({host_address(region) + part.begin, host_address(region) + part.end});
      });
    });
  }

  void add_checksum(const Region& region, uint64_t factor, const Region& total) override {
    const auto add = [&](Range part) {
      const auto bytes = host_bytes(region).subspan(part.begin, part.size());
      __atomic_fetch_add(host_address<uint64_t>(total),
                         factor * checksum(bytes, part.begin / sizeof(uint32_t)), __ATOMIC_RELAXED);
    };
    const auto bytes = static_cast<int64_t>(region.bytes);
    perform([&] {
      if (region.bytes < 64 * kKiB) return add({0, bytes});
      pool_->run([&](const ThreadPool::Worker& worker) { add(worker.share(bytes, 4 * kKiB)); });
    });
  }

  void read(const File& file, uint64_t offset, const Region& to) override {
    perform([&] { parallel_read(*pool_, file, offset, host_bytes(to)); });
  }

  void copy(Device& source, const Region& from, const Region& to) override {
    perform([&] { copy_sync(source, from, to); });
  }

  Event record(Queue /*queue*/) override { return {this}; }

  void await(Queue /*queue*/, const Event& event) override {
    perform([&] { event.wait(); });
  }

 private:
  void wait(uint64_t /*mark*/) override {
    if (error_) std::rethrow_exception(error_);
  }

  template <typename Work>
  void perform(const Work& work) {
    if (error_) return;
    try {
      work();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  const cpu::Kernels& kernels_;
  std::shared_ptr<ThreadPool> pool_;
  std::optional<int> node_;
  std::exception_ptr error_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(const cpu::Kernels& kernels,
                                        std::shared_ptr<ThreadPool> pool,
                                        std::optional<int> numa_node) {
  return std::make_unique<CpuDevice>(kernels, std::move(pool), numa_node);
}

}  // namespace shardfit
