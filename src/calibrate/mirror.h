#pragma once

#include <span>
#include <vector>

#include "device/blocking.h"
#include "device/host_call.h"

namespace shardfit {

/// The host's view of some floats of a device. On the host that is the memory itself.
class Mirror {
 public:
  Mirror(Device& device, bool is_host) : device_(device), is_host_(is_host) {}

  /// To be filled, and then sent.
  std::span<float> open(const Region& region, size_t count) {
    if (is_host_) return {host_address<float>(region), count};
    staged_.resize(count);
    return staged_;
  }
  void send(const Region& region) {
    if (!is_host_) upload_now(device_, std::span(staged_), region);
  }
  std::span<const float> fetch(const Region& region, size_t count) {
    const std::span<float> floats = open(region, count);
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
