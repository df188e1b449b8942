// The base class of the devices that use host memory.
#pragma once

#include <span>
#include <vector>

#include "base/limits.h"
#include "base/thread_pool.h"
#include "device/device.h"

namespace shardfit {

/// Allocates with mmap, so destroying the device returns all of its memory to the operating system.
class HostDevice : public Device {
 public:
  HostDevice() = default;
  HostDevice(const HostDevice&) = delete;
  HostDevice& operator=(const HostDevice&) = delete;
  ~HostDevice() override;

 protected:
  static constexpr uint64_t kHugePage = 2 * kMiB;

  std::span<std::byte> map(uint64_t bytes, uint64_t dense_bytes);
  static void copy_sync(Device& source, const Region& from, const Region& to);

 private:
  std::vector<std::span<std::byte>> mappings_;
};

/// Fills `to` from a file. A large read is split among the pool's workers.
void parallel_read(ThreadPool& pool, const File& file, uint64_t offset, std::span<std::byte> to);

}  // namespace shardfit
