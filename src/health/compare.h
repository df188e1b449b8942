// Finds the block and the device at which a placed model diverges from a CPU-only run.
#pragma once

#include "health/model_loader.h"
#include "shardfit/diagnosis.h"

namespace shardfit {

/// Runs a short input with the plan's placement and again on the CPU alone, and compares the runs
/// block by block. Both keep activations and the KV cache in f32, because quantization would
/// magnify harmless differences. Faults that the run-time checks find are returned, not thrown.
Verification compare_with_cpu(ModelLoader& loader, Plan plan, const RuntimeEnv& env);

/// Returns the extra host memory that the comparison needs, for `ranks` tensor-parallel ranks.
uint64_t comparison_bytes(const Graph& model, int ranks);

}  // namespace shardfit
