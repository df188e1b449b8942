#include "plan/execution_plan.h"

#include <algorithm>

#include "base/error.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

bool only_scratch_has_grown(const Plan& saved, const Plan& counted) {
  return std::ranges::equal(saved.devices, counted.devices, [](const auto& was, const auto& is) {
    return was.total_bytes() <= was.budget_bytes && is.weights_bytes <= was.weights_bytes &&
           is.kv_cache_bytes <= was.kv_cache_bytes;
  });
}

}  // namespace

ExecutionPlan from_report(Plan report, std::shared_ptr<const Graph> graph) {
  ExecutionPlan plan{.graph = std::move(graph), .report = std::move(report)};
  if (plan.report.tp == 1 && plan.report.pp == 1 && plan.report.ranks.empty()) {
    plan.placement = placement_of(plan.report, *plan.graph);
  } else {
    plan.placement = plan.parallel.emplace(parallel_placement_of(plan.report, *plan.graph))
                         .ranks.front()
                         .placement;
  }
  return plan;
}

ExecutionPlan recount_plan(const Plan& saved, const std::shared_ptr<const Graph>& graph,
                           uint64_t program_bytes) {
  const auto count = [&](const Plan& report) {
    ExecutionPlan plan = from_report(report, graph);
    plan.parallel ? record_parallel_placement(*graph, *plan.parallel, program_bytes, plan.report)
                  : record_placement(*graph, plan.placement, program_bytes, plan.report);
    return plan;
  };
  ExecutionPlan counted = count(saved);
  if (counted.report.fits || !only_scratch_has_grown(saved, counted.report)) return counted;
  for (Plan report = counted.report; report.chunk_tokens > 1;) {
    report.chunk_tokens -= ceil_div(report.chunk_tokens, 8);
    report.logit_rows = std::min(report.logit_rows, report.chunk_tokens);
    ExecutionPlan leaner = count(report);
    if (!leaner.report.fits) continue;
    leaner.report.notes.push_back(
        fmt::format("chunk_tokens is lowered from {} to {} to keep to the budgets",
                    saved.chunk_tokens, report.chunk_tokens));
    return leaner;
  }
  return counted;
}

DoesNotFitError::DoesNotFitError(const Plan& plan)
    : Error(fmt::format("the model does not fit: memory is {} short",
                        format_size(plan.shortfall_bytes))),
      plan_(std::make_shared<const Plan>(plan)) {}

}  // namespace shardfit
