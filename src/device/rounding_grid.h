#pragma once

#include "device/host_call.h"

// What `op::Round` means, for the devices that run on the host.

namespace shardfit {

/// The values (code - zero) * scale, for the codes from `lowest` to `highest`.
struct Grid {
  float lowest = 0;
  float highest = 0;
  float scale = 1;
  float zero = 0;
};

/// Of a value within the range of the codes. Ties go to the even one.
float nearest_code(InputRounding::Codes codes, float value);

/// The input's values, counted across its rows, that share a grid with the one at `index`.
Range scope_of(const op::Round& round, const HostCall& call, int64_t index);

/// For a scope with these extremes, in the arithmetic of compressed-tensors on 32-bit floats.
Grid grid_of(const op::Round& round, float least, float most);

}  // namespace shardfit
