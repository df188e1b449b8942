// Measures a loaded model's prefill and decode throughput.
#pragma once

#include "engine/engine.h"
#include "shardfit/measurement.h"

namespace shardfit {

/// Times prefill and greedy decode on random tokens. Prefill computes only the last token's logits.
BenchResult bench(const Engine& engine, const BenchOptions& options);

}  // namespace shardfit
