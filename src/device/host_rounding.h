#pragma once

#include "device/host_call.h"
#include "encoding/rounding_grid.h"

// What `op::Round` means, for the devices that run on the host.

namespace shardfit {

/// The input's values, counted across its rows, that share a grid with the one at `index`.
Range scope_of(const op::Round& round, const HostCall& call, int64_t index);

/// For a scope with these extremes.
RoundingGrid grid_of(const op::Round& round, float least, float most);

}  // namespace shardfit
