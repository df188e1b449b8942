// Checks that a model gives the right results on its planned devices, and locates any divergence.
#pragma once

#include "health/model_loader.h"
#include "shardfit/diagnosis.h"

namespace shardfit {

/// Computes one token's logits twice: by prefill, and by decode steps. Returns whether both results
/// are finite and roughly agree. It leaves KV slot 0 empty. No threshold is right for every model,
/// so a failure is only a reason to call `compare_with_cpu`.
bool passes_probe(Runner& runner);

/// Runs a short input with the plan's placement and again on the CPU alone, and compares the runs
/// block by block. Both runs keep activations and the KV cache in f32, because quantization would
/// magnify harmless differences. Faults that the run-time checks find are returned, not thrown.
Verification compare_with_cpu(ModelLoader& loader, Plan plan, const RuntimeEnv& env);

/// Returns the extra host memory that the comparison needs, for `ranks` tensor-parallel ranks.
uint64_t comparison_bytes(const Graph& model, int ranks);

}  // namespace shardfit
