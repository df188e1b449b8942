// Gives the host access to float buffers on a device.
#pragma once

#include <span>
#include <vector>

#include "device/blocking.h"
#include "device/host_call.h"

namespace shardfit {

/// The host's view of a device region. For a GPU it is a staging copy, and for the CPU it is the
/// region itself.
class HostView {
 public:
  HostView(Device& device, bool is_host) : device_(device), is_host_(is_host) {}

  /// Returns a buffer for the caller to fill before calling `upload`.
  std::span<float> write_buffer(const Region& region, size_t count) {
    if (is_host_) return {host_address<float>(region), count};
    staged_.resize(count);
    return staged_;
  }
  void upload(const Region& region) {
    if (!is_host_) upload_sync(device_, std::span(staged_), region);
  }
  std::span<const float> download(const Region& region, size_t count) {
    const std::span<float> floats = write_buffer(region, count);
    if (!is_host_)
      device_.download(region.part(0, floats.size_bytes()), std::as_writable_bytes(floats));
    device_.record(Queue::compute).wait();
    return floats;
  }

 private:
  Device& device_;
  bool is_host_;
  std::vector<float> staged_;
};

}  // namespace shardfit
