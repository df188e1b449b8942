#pragma once

#include "engine/engine.h"
#include "shardfit/measurement.h"

namespace shardfit {

/// Times prefill, with logits for the last token, and greedy decode, on random tokens.
BenchResult bench(const Engine& engine, const BenchOptions& options);

}  // namespace shardfit
