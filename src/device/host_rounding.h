// The scopes and quantization grids of `op::FakeQuant`, shared by the host devices.
#pragma once

#include "device/host_call.h"
#include "quant/fake_quant_grid.h"

namespace shardfit {

/// Returns the range of input values that share a scale and zero point with the value at `index`.
/// Indices count across rows.
Range scope_of(const op::Round& round, const HostCall& call, int64_t index);

/// Returns the quantization grid for a scope with this minimum and maximum.
FakeQuantGrid grid_of(const op::Round& round, float least, float most);

}  // namespace shardfit
