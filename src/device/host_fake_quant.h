// Helpers for `op::FakeQuant` that the cpu and reference devices share.
#pragma once

#include "device/host_call.h"
#include "quant/fake_quant_grid.h"

namespace shardfit {

/// Returns the range of input values that share a scale and zero point with the value at `index`.
/// Indices count across rows.
Range quant_scope_of(const op::FakeQuant& fake_quant, const HostCall& call, int64_t index);

/// Returns the scale and zero point for values with this minimum and maximum.
FakeQuantGrid quant_grid_of(const op::FakeQuant& fake_quant, float min_value, float max_value);

}  // namespace shardfit
