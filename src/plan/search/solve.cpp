#include "plan/search/solve.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "plan/memory/staging.h"
#include "plan/parallel/parallel_search.h"
#include "plan/report/shortfall.h"
#include "plan/search/generation.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

void lower_batch_to_fit(PlacementProblem& problem, Plan& plan) {
  for (PlacementProblem smaller : {without_offload(problem), problem}) {
    for (; smaller.config.batch > 0; smaller.config.batch /= 2) {
      if (!has_placement(smaller)) continue;
      note_lowered_batch(problem.config.batch, smaller.config.batch, plan);
      problem.config.batch = smaller.config.batch;
      return;
    }
  }
  problem.config.batch = 1;
}

// Returns the longest context that avoids offload, else the longest that fits at all. If none fits,
// returns the shortest useful context, so that the reported shortfall is as small as possible.
int64_t default_context(const PlacementProblem& problem, int64_t least) {
  const int64_t initial_context = problem.config.context;
  least = std::min(initial_context, std::max(least, least_useful_context(problem.model->config)));
  for (PlacementProblem attempt : {without_offload(problem), problem}) {
    if (has_placement(attempt)) return initial_context;
    // Prefer a slightly shorter context to tiny chunks, which make prefill very slow.
    for (const int64_t min_chunk : {32, 1}) {
      attempt.min_chunk_tokens = min_chunk;
      if (const auto context = longest_context(attempt, least)) return *context;
    }
  }
  return least;
}

void choose_batch_and_context(PlacementProblem& problem, const PlacementOptions& options,
                              const Workload& workload, Plan& plan) {
  if (!options.batch && workload.batch > 1) lower_batch_to_fit(problem, plan);
  if (!options.context && !workload.context) {
    const int64_t initial_context =
        std::exchange(problem.config.context, default_context(problem, workload.least_context));
    note_lowered_context(initial_context, problem.config.context, plan);
  }
  if (const int64_t limit = problem.model->config.context_limit; problem.config.context > limit) {
    plan.notes.push_back(fmt::format("the context of {} tokens is past the model's limit of {}",
                                     problem.config.context, limit));
  }
}

uint64_t spilled_bytes(const Graph& model, const Placement& placement) {
  uint64_t bytes = 0;
  for (const ParameterId id : spilled_weights(model, placement.units))
    bytes += model.parameters[id].bytes();
  return bytes;
}

void note_disk_use(uint64_t spilled, const PlacementOptions& options, Plan& plan) {
  if (spilled > 0) {
    plan.notes.push_back(fmt::format(
        "{} of offloaded weights are converted into a temporary file; SHARDFIT_SPILL_DIR names its "
        "folder",
        format_size(spilled)));
  }
  const auto disk = std::ranges::find_if(options.max_memory,
                                         [](const auto& budget) { return is_disk(budget.first); });
  if (disk == options.max_memory.end() || plan.offloaded_bytes <= disk->second) return;
  plan.notes.push_back(
      fmt::format("the budget for disk is ignored{}; --no-offload refuses the disk",
                  spilled > 0 ? "" : ", as weights stay in the model's own files"));
}

void note_idle_modules(const Graph& model, const PlacementOptions& options, Plan& plan) {
  uint64_t bytes = 0;
  std::vector<std::string> names;
  for (const UnusedModule& module : model.unused_modules) {
    if (module.is_skipped && options.speculate == Speculate::mtp) continue;
    bytes += module.bytes;
    names.push_back(module.name);
  }
  if (bytes == 0) return;
  constexpr size_t kMaxNamed = 6;
  if (names.size() > kMaxNamed) {
    names[kMaxNamed - 1] = fmt::format("and {} more", names.size() - kMaxNamed + 1);
    names.resize(kMaxNamed);
  }
  plan.notes.push_back(fmt::format("only the text model is counted; {} of {} are not loaded",
                                   format_size(bytes), printable(join(names, ", "))));
}

uint64_t spilled_bytes(const ExecutionPlan& plan) {
  if (!plan.parallel) return spilled_bytes(*plan.graph, plan.placement);
  uint64_t bytes = 0;
  for (const RankPlacement& rank : plan.parallel->ranks)
    bytes += spilled_bytes(rank.shard->model, rank.placement);
  return bytes;
}

/// Completes a plan that has only its placement, or only its ranks.
Solution solution_of(ExecutionPlan plan, const PlanRequest& request,
                     const PlacementProblem& problem) {
  if (plan.parallel) {
    plan.placement = plan.parallel->ranks.front().placement;
    record_parallel_placement(*plan.graph, *plan.parallel, request.program_bytes, plan.report);
  } else {
    record_placement(*plan.graph, plan.placement, request.program_bytes, plan.report);
  }
  const Timing timing = timing_of(plan, *problem.hardware);
  plan.report.predicted_tokens_per_second = 1 / timing.token;
  return {std::move(plan), timing};
}

Solution nearest_solution(const PlanRequest& request, const PlacementProblem& problem) {
  ExecutionPlan plan{request.graph};
  if (problem.parallel != nullptr) {
    plan.parallel.emplace(nearest_parallel_placement(problem));
  } else {
    plan.placement = nearest_placement(problem);
  }
  Solution solution = solution_of(std::move(plan), request, problem);
  Plan& report = solution.plan.report;
  report.fits = false;
  report.suggestions = suggest(problem, request.options, report, request.workload.least_context);
  return solution;
}

}  // namespace

int64_t least_useful_context(const ModelConfig& model) {
  constexpr int64_t kMinUsefulContext = 256;
  return std::min(kMinUsefulContext, model.context_limit / 32);
}

void note_lowered_batch(int64_t from, int64_t to, Plan& plan) {
  if (to >= from) return;
  plan.notes.push_back(fmt::format("the batch is lowered from {} to {} to save memory", from, to));
}

void note_lowered_context(int64_t from, int64_t to, Plan& plan) {
  if (to >= from) return;
  plan.notes.push_back(fmt::format(
      "the context is lowered from {} to {} tokens to save memory; --context sets it", from, to));
}

Timing timing_of(const ExecutionPlan& plan, const Hardware& hardware) {
  return plan.parallel ? parallel_timing(*plan.parallel, hardware)
                       : CostModel(*plan.graph, hardware).timing(plan.placement);
}

std::optional<Solution> place(const PlanRequest& request, const PlacementProblem& problem) {
  ExecutionPlan plan{request.graph};
  if (problem.parallel != nullptr) {
    plan.parallel = search_parallel(problem);
    if (!plan.parallel) return std::nullopt;
  } else {
    std::optional<Placement> found = problem.for_transformers
                                         ? search_for_transformers(problem, plan.report.notes)
                                         : search(problem);
    if (!found) return std::nullopt;
    plan.placement = std::move(*found);
  }
  Solution solution = solution_of(std::move(plan), request, problem);
  solution.plan.report.fits = true;
  return solution;
}

Solution solve(const PlanRequest& request, PlacementProblem problem) {
  Plan choices;
  apply_generation_options(request, problem, choices.notes);
  if (problem.config.substitutes == Substitutes::offloaded) {
    PlacementProblem sized = problem;
    Plan ignored;
    choose_batch_and_context(sized, request.options, request.workload, ignored);
    if (has_placement(without_offload(sized))) problem.config.substitutes = Substitutes::all;
  }
  choose_batch_and_context(problem, request.options, request.workload, choices);
  grow_kv_pool(request, problem);
  std::optional<Solution> found = place(request, problem);
  Solution solution = found ? add_optional_features(request, problem, std::move(*found))
                            : nearest_solution(request, problem);
  Plan& plan = solution.plan.report;
  plan.notes.insert(plan.notes.begin(), choices.notes.begin(), choices.notes.end());
  note_disk_use(spilled_bytes(solution.plan), request.options, plan);
  note_idle_modules(*problem.model, request.options, plan);
  return solution;
}

}  // namespace shardfit
