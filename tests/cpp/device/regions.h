// Test helpers that upload a vector to a device and download it again.
#pragma once

#include <vector>

#include "device/device.h"

namespace shardfit::test {

template <typename T>
Region filled(Device& device, const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  const Region region{device.allocate(bytes.size(), 0), 0, bytes.size()};
  device.upload(bytes, region);
  device.record(Queue::compute).wait();
  return region;
}

inline std::vector<float> floats_in(Device& device, const Region& region) {
  std::vector<float> values(region.bytes / sizeof(float));
  device.download(region, std::as_writable_bytes(std::span(values)));
  device.record(Queue::compute).wait();
  return values;
}

}  // namespace shardfit::test
