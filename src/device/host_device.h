#pragma once

#include <span>
#include <vector>

#include "base/limits.h"
#include "device/device.h"

namespace shardfit {

/// A device whose memory is the host's. It maps its buffers itself, so that all of them go back to
/// the system with it.
class HostDevice : public Device {
 public:
  HostDevice() = default;
  HostDevice(const HostDevice&) = delete;
  HostDevice& operator=(const HostDevice&) = delete;
  ~HostDevice() override;

 protected:
  static constexpr uint64_t kHugePage = 2 * kMiB;

  std::span<std::byte> map(uint64_t bytes, uint64_t dense_bytes);
  static void copy_now(Device& source, const Region& from, const Region& to);

 private:
  std::vector<std::span<std::byte>> mappings_;
};

}  // namespace shardfit
