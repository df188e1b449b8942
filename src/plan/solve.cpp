#include "plan/solve.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "plan/for_transformers.h"
#include "plan/shortfall.h"
#include "plan/solvable.h"
#include "plan/staging.h"
#include "plan/team_search.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr int64_t kUsefulContext = 256;

Problem without_offload(Problem problem) {
  problem.offload = false;
  return problem;
}

void lower_batch_to_fit(Problem& problem, Plan& plan) {
  for (Problem smaller : {without_offload(problem), problem}) {
    for (; smaller.sizing.batch > 0; smaller.sizing.batch /= 2) {
      if (!is_solvable(smaller)) continue;
      if (smaller.sizing.batch < problem.sizing.batch) {
        plan.notes.push_back(fmt::format("the batch is lowered from {} to {} to save memory",
                                         problem.sizing.batch, smaller.sizing.batch));
      }
      problem.sizing.batch = smaller.sizing.batch;
      return;
    }
  }
  problem.sizing.batch = 1;
}

// Returns the longest context that avoids offload, else the longest that fits at all. If none fits,
// returns the shortest useful context, so that the reported shortfall is as small as possible.
int64_t default_context(const Problem& problem, int64_t least) {
  const int64_t usual = problem.sizing.context;
  const int64_t useful = std::min(kUsefulContext, problem.model->config.context_limit / 32);
  least = std::min(usual, std::max(least, useful));
  for (Problem attempt : {without_offload(problem), problem}) {
    if (is_solvable(attempt)) return usual;
    // Prefer a slightly shorter context to tiny chunks, which make prefill very slow.
    for (const int64_t least_chunk : {32, 1}) {
      attempt.least_chunk_tokens = least_chunk;
      if (const auto context = longest_context(attempt, least)) return *context;
    }
  }
  return least;
}

void settle_sizes(Problem& problem, const PlacementOptions& options, const Workload& workload,
                  Plan& plan) {
  if (!options.batch && workload.batch > 1) lower_batch_to_fit(problem, plan);
  if (!options.context && !workload.context) {
    const int64_t usual =
        std::exchange(problem.sizing.context, default_context(problem, workload.least_context));
    if (problem.sizing.context < usual) {
      plan.notes.push_back(fmt::format(
          "the context is lowered from {} to {} tokens to save memory; --context sets it", usual,
          problem.sizing.context));
    }
  }
  if (const int64_t limit = problem.model->config.context_limit; problem.sizing.context > limit) {
    plan.notes.push_back(fmt::format("the context of {} tokens is past the model's limit of {}",
                                     problem.sizing.context, limit));
  }
}

uint64_t spilled_bytes(const Graph& model, const Placement& placement) {
  uint64_t bytes = 0;
  for (const ParameterId id : spilled_weights(model, placement.homes)) {
    bytes += model.parameters[id].bytes();
  }
  return bytes;
}

void note_disk_use(uint64_t spilled, const PlacementOptions& options, Plan& plan) {
  if (spilled > 0) {
    plan.notes.push_back(fmt::format(
        "{} of offloaded weights are converted into a temporary file; SHARDFIT_SPILL_DIR names its "
        "folder",
        format_size(spilled)));
  }
  const auto disk = options.max_memory.find(kDisk);
  if (disk == options.max_memory.end() || plan.offloaded_bytes <= disk->second) return;
  plan.notes.push_back(
      fmt::format("the budget for disk is ignored{}; --no-offload refuses the disk",
                  spilled > 0 ? "" : ", as weights stay in the model's own files"));
}

void note_idle_modules(const Graph& model, Plan& plan) {
  uint64_t bytes = 0;
  std::vector<std::string> names;
  for (const UnusedModule& module : model.unused_modules) {
    bytes += module.bytes;
    names.push_back(module.name);
  }
  if (bytes == 0) return;
  constexpr size_t kMostNamed = 6;
  if (names.size() > kMostNamed) {
    names[kMostNamed - 1] = fmt::format("and {} more", names.size() - kMostNamed + 1);
    names.resize(kMostNamed);
  }
  plan.notes.push_back(fmt::format("only the text model is counted; {} of {} are not loaded",
                                   format_size(bytes), printable(join(names, ", "))));
}

}  // namespace

Solution solve(Problem problem, const PlacementOptions& options, const Workload& workload,
               uint64_t program_bytes) {
  const Graph& model = *problem.model;
  Solution solution;
  Plan& plan = solution.plan;
  settle_sizes(problem, options, workload, plan);
  uint64_t spilled = 0;
  if (problem.team != nullptr) {
    const std::optional<TeamPlacement> found = search_team(problem);
    const TeamPlacement placed = found ? *found : nearest_team_placement(problem);
    record_team(model, placed, program_bytes, plan);
    plan.fits = found.has_value();
    solution.timing = time_team(placed, *problem.hardware);
    for (const RankPlacement& rank : placed.ranks) {
      spilled += spilled_bytes(rank.shard->model, rank.placement);
    }
  } else {
    const std::optional<Placement> found =
        problem.for_transformers ? search_for_transformers(problem, plan.notes) : search(problem);
    const Placement placement = found ? *found : nearest_placement(problem);
    record_placement(model, placement, program_bytes, plan);
    plan.fits = found.has_value();
    solution.timing = CostModel(model, *problem.hardware).timing(placement);
    spilled = spilled_bytes(model, placement);
  }
  plan.predicted_tokens_per_second = 1 / solution.timing.token;
  note_disk_use(spilled, options, plan);
  note_idle_modules(model, plan);
  if (!plan.fits) plan.suggestions = suggest(problem, options, plan, workload.least_context);
  return solution;
}

}  // namespace shardfit
