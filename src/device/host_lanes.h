// The part of the `Lanes` interface (device/lanes.h) that the host devices share.
#pragma once

#include "device/host_call.h"
#include "quant/half.h"

namespace shardfit {

struct HostLanes {
  template <typename T>
  static T* at(const Region& region) {
    return host_address<T>(region);
  }
  static float from_f16(uint16_t bits) { return shardfit::from_f16(bits); }
  static float from_bf16(uint16_t bits) { return shardfit::from_bf16(bits); }
};

}  // namespace shardfit
