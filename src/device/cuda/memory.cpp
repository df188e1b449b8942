#include "device/cuda/memory.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "device/cuda/cuda_device.h"
#include "device/cuda/self_test.h"

namespace shardfit::cuda {
namespace {

Memory ask_driver(const Gpu& gpu) {
  size_t free = 0;
  size_t total = 0;
  gpu.select();
  gpu.check(gpu.runtime->memory(&free, &total));
  return {free, total};
}

uint64_t bytes_of_open_device(const Gpu& gpu) {
  check_kernels(gpu, {});
  const uint64_t before = ask_driver(gpu).usable;
  const std::unique_ptr<Device> device = make_cuda_device(gpu, nullptr);
  return before - std::min(before, ask_driver(gpu).usable);
}

}  // namespace

Memory measure_memory(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, uint64_t> device_bytes;
  const std::lock_guard lock(mutex);
  if (!device_bytes.contains(gpu.index)) device_bytes.emplace(gpu.index, bytes_of_open_device(gpu));
  Memory memory = ask_driver(gpu);
  memory.usable -= std::min(memory.usable, device_bytes[gpu.index]);
  return memory;
}

}  // namespace shardfit::cuda
