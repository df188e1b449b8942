#include "device/cuda/memory.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "device/cuda/cuda_device.h"
#include "device/cuda/self_test.h"

namespace shardfit::cuda {
namespace {

Memory query_memory(const Gpu& gpu) {
  size_t free = 0;
  size_t total = 0;
  gpu.select();
  gpu.check(gpu.runtime->memory(&free, &total));
  return {free, total};
}

// Returns the bytes that an open device takes besides its arena.
uint64_t device_overhead(const Gpu& gpu) {
  const uint64_t before = query_memory(gpu).usable;
  const std::unique_ptr<Device> device = make_cuda_device(gpu, nullptr);
  return before - std::min(before, query_memory(gpu).usable);
}

}  // namespace

Memory measure_memory(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, uint64_t> overhead_of_healthy_gpus;
  const std::lock_guard lock(mutex);
  const auto known = overhead_of_healthy_gpus.find(gpu.index);
  const bool is_new = known == overhead_of_healthy_gpus.end();
  const bool miscomputed =
      is_new &&
      find_wrong_kernels(*make_cuda_device(gpu, std::make_shared<ThreadPool>(1)), {}) != nullptr;
  const uint64_t overhead = is_new ? device_overhead(gpu) : known->second;
  if (!miscomputed) overhead_of_healthy_gpus[gpu.index] = overhead;
  const Memory memory = query_memory(gpu);
  return {memory.usable - std::min(memory.usable, overhead), memory.total, miscomputed};
}

}  // namespace shardfit::cuda
