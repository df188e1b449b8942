#pragma once

#include "device/host_call.h"
#include "encoding/half.h"

namespace shardfit {

/// What the host's devices share of the `Lanes` of `lanes.h`.
struct HostLanes {
  template <typename T>
  static T* at(const Region& region) {
    return host_address<T>(region);
  }
  static float from_f16(uint16_t bits) { return shardfit::from_f16(bits); }
  static float from_bf16(uint16_t bits) { return shardfit::from_bf16(bits); }
};

}  // namespace shardfit
