// Helpers for the planner's tests, which plan for a fixed machine with 64 GiB and two cores.
#pragma once

#include "base/limits.h"
#include "model/passes/quantize.h"
#include "plan/planner.h"
#include "support/tiny_model.h"

namespace shardfit::test {

inline Plan plan_of(Graph model, const PlacementOptions& options, const Workload& workload = {},
                    const Reporter& reporter = {}) {
  quantize_on_load(model, {options.quantize, options.quantize_head, options.group_size}, reporter);
  return plan_graph({std::make_shared<Graph>(model), options, workload, 16 * kMiB},
                    {{64 * kGiB, "the host"}, 2}, reporter)
      .report;
}

/// Returns where each module is stored, as "cpu:0 cpu:0 disk ...".
inline std::string stores(const Plan& plan) {
  std::string text;
  for (const ModulePlacement& entry : plan.placements)
    text += (text.empty() ? "" : " ") + entry.stored;
  return text;
}

}  // namespace shardfit::test
