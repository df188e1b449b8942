#include "plan/report/recount.h"

#include <fmt/core.h>

#include <algorithm>

#include "plan/parallel/parallel_plan.h"

namespace shardfit {
namespace {

bool only_scratch_has_grown(const Plan& saved, const Plan& counted) {
  return std::ranges::equal(saved.devices, counted.devices, [](const auto& was, const auto& is) {
    return was.total_bytes() <= was.budget_bytes && is.weights_bytes <= was.weights_bytes &&
           is.kv_cache_bytes <= was.kv_cache_bytes;
  });
}

}  // namespace

Plan recount_plan(const Plan& saved, const Graph& model, uint64_t program_bytes) {
  const auto count = [&](Plan plan) {
    if (plan.tp == 1 && plan.pp == 1 && plan.ranks.empty()) {
      record_placement(model, placement_of(plan, model), program_bytes, plan);
    } else {
      record_parallel_placement(model, parallel_placement_of(plan, model), program_bytes, plan);
    }
    return plan;
  };
  Plan counted = count(saved);
  if (counted.fits || !only_scratch_has_grown(saved, counted)) return counted;

  Plan leaner = counted;
  while (!leaner.fits && leaner.chunk_tokens > 1) {
    leaner.chunk_tokens -= ceil_div(leaner.chunk_tokens, 8);
    leaner.logit_rows = std::min(leaner.logit_rows, leaner.chunk_tokens);
    leaner = count(leaner);
  }
  if (!leaner.fits) return counted;
  leaner.notes.push_back(fmt::format("chunk_tokens is lowered from {} to {} to keep to the budgets",
                                     saved.chunk_tokens, leaner.chunk_tokens));
  return leaner;
}

PlacementOptions same_weights_as(const Plan& plan) {
  return {.activations = plan.activations,
          .threads = plan.threads,
          .quantize = plan.quantize,
          .quantize_head = plan.quantize_head,
          .group_size = plan.group_size,
          .adapter = plan.adapter};
}

}  // namespace shardfit
