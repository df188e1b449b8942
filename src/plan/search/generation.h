// Plans what only generation needs: the size of the KV pool, snapshots and speculative decoding.
#pragma once

#include "plan/search/solve.h"

namespace shardfit {

/// Returns whether `--speculate auto` should spend memory on a drafter, given the predicted times.
bool speculation_pays(double seconds_without, double seconds_with);

/// Applies `--kv-tokens`, `--speculate` and their like. Without `--kv-tokens`, an open-ended
/// workload starts with a pool of one context.
void apply_generation_options(const PlanRequest& request, PlacementProblem& problem,
                              std::vector<std::string>& notes);

/// Gives the KV pool of an open-ended workload what the budgets leave. Call this once the batch and
/// the context are chosen.
void grow_kv_pool(const PlanRequest& request, PlacementProblem& problem);

/// Returns `base`, or a solution with those optional features that the cost model finds worth their
/// memory. It fills in the report's `speculation`.
Solution add_optional_features(const PlanRequest& request, const PlacementProblem& problem,
                               Solution base);

}  // namespace shardfit
