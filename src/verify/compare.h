#pragma once

#include "shardfit/diagnosis.h"
#include "verify/model_source.h"

namespace shardfit {

/// Runs a short passage as the plan places the model, and again on the CPU alone, and compares the
/// two block by block. Both keep activations and cache in floats: rounding would magnify harmless
/// differences. Faults that the rig's checks find are in the result, and not thrown.
Verification compare(ModelSource& source, Plan plan, const Rig& rig);

/// The host memory that this takes beside a plan of so many tensor-parallel `ranks`.
uint64_t comparison_bytes(const Description& model, int ranks);

}  // namespace shardfit
