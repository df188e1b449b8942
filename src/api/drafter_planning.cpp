// Plans a model together with the draft model or MTP head that drafts its tokens.
#include "api/files_loader.h"
#include "api/job_state.h"
#include "base/error.h"
#include "base/strings.h"
#include "health/fallback.h"
#include "plan/options.h"
#include "plan/search/cost_model.h"
#include "plan/search/generation.h"
#include "plan/search/solve.h"

namespace shardfit {
namespace {

// A model's vocabulary may have more special tokens than its draft model's, or more padding.
void check_same_tokenizer(ModelFiles::State& model, ModelFiles::State& draft) {
  const int64_t ours = model.model_config().vocabulary;
  const int64_t theirs = draft.model_config().vocabulary;
  const auto refuse = [&](const std::string& difference) {
    fail("the draft model {} has another tokenizer than {}: {}", quote(draft.name()),
         quote(model.name()), difference);
  };
  if (!model.encoder().has_tokenizer() || !draft.encoder().has_tokenizer()) {
    if (ours != theirs) refuse(fmt::format("it has {} tokens, not {}", theirs, ours));
    return;
  }
  if (const auto id = model.encoder().tokenizer().first_difference(draft.encoder().tokenizer()))
    refuse(fmt::format("their tokens with the id {} differ", *id));
}

PlacementOptions draft_options(const PlacementOptions& options, const Graph& draft,
                               const Plan& alone) {
  PlacementOptions own = without(Option::changes_weights, options);
  own.draft_model.clear();
  own.speculate = Speculate::ngram;  // Any drafter makes the plan count what a rollback needs.
  own.device_map = own.tp_plan = "auto";
  own.tp = own.pp = 1;
  const int64_t context = options.context.value();
  if (draft.config.learned_positions) own.context = std::min(context, draft.config.context_limit);
  if (!options.kv_tokens && alone.kv_tokens < alone.batch * alone.context) own.kv_tokens = context;
  // An MTP head follows its model's quantization, but its drafts need 8 bits.
  if (options.draft_model.empty() && !options.quantize.empty()) own.quantize = "W8A16";
  return own;
}

// Each process has a budget of its own, and the drafter takes its memory from that of rank 0.
std::vector<ExecutionPlan> plan_on_rank_0(PlanRequest drafter, const PlanRequest& model,
                                          Machine machine, const Reporter& reporter) {
  std::vector<RankResources> ranks = machine.gather_rank_resources();
  DeviceBudget& budget = ranks.front().device;
  drafter.options.devices.clear();
  drafter.options.max_memory = {{budget.name.text(), budget.bytes}};
  drafter.options.threads = ranks.front().threads;
  Machine local = machine;
  local.processes = 1;
  std::vector<ExecutionPlan> plans = {plan_graph(drafter, local, reporter)};
  budget.bytes -= std::min(budget.bytes, plans.front().report.devices.front().total_bytes());
  machine.gather_rank_resources = [&] { return ranks; };
  plans.push_back(plan_graph(model, machine, reporter));
  return plans;
}

bool is_resident(const ExecutionPlan& plan) {
  return plan.report.fits && plan.report.offloaded_bytes == 0 && !plan.placement.offloads();
}

/// Plans a model and its drafter in one set of budgets.
struct PairPlanner {
  /// The model's plan says whether both fit.
  struct Pair {
    ExecutionPlan model;
    Plan drafter;
    std::vector<DevicePlan> budgets;  ///< The whole budgets, of which each plan lists its share.
  };

  ModelFiles::State& draft;
  const Machine& machine;
  const Reporter& reporter;

  Pair plan_at(PlanRequest request, const Plan& alone, int64_t context) const {
    request.options.context = context;
    request.options.batch = alone.batch;
    // The drafter runs several times for each token, so it is the first to get memory.
    PlanRequest first = request;
    first.options = draft_options(request.options, *draft.graph(), alone);
    first.graph = draft.graph(first.options);
    first.workload.scoring = false;
    first.has_priority = true;
    std::vector<ExecutionPlan> plans =
        machine.processes > 1 ? plan_on_rank_0(first, request, machine, reporter)
                              : plan_graphs(std::array{first, request}, machine, reporter);
    Pair pair{std::move(plans.back()), std::move(plans.front().report)};
    Plan& report = pair.model.report;
    if (!pair.drafter.fits) {
      report.fits = false;
      report.shortfall_bytes = pair.drafter.shortfall_bytes;
    }
    report.suggestions.clear();  // They would not count both graphs.
    return pair;
  }

  // A default context is halved until the drafter forces no offload, or else until both fit.
  Pair plan(const PlanRequest& request) const {
    const ExecutionPlan alone = plan_graph(request, machine, reporter);
    const ModelConfig& config = request.graph->config;
    const bool is_fixed = request.options.context || request.workload.context;
    const int64_t least = std::max(request.workload.least_context, least_useful_context(config));
    std::optional<Pair> best;
    for (int64_t context = alone.report.context;; context = std::max(least, context / 2)) {
      Pair pair = plan_at(request, alone.report, context);
      const bool is_enough = is_resident(alone) ? is_resident(pair.model) : pair.model.report.fits;
      if (is_enough || !best || !best->model.report.fits) best = std::move(pair);
      if (is_enough || is_fixed || context <= least) break;
    }
    Plan& report = best->model.report;
    if (!request.options.batch) note_lowered_batch(request.workload.batch, report.batch, report);
    if (!is_fixed)
      note_lowered_context(std::min(kDefaultContext, config.context_limit), report.context, report);
    best->budgets = alone.report.devices;
    return std::move(*best);
  }

  // Each suggestion is planned, so the pair fits if its flags are appended.
  std::vector<Suggestion> suggest(const PlanRequest& request, const Pair& pair) const {
    const Plan& nearest = pair.model.report;
    std::vector<Suggestion> suggestions;
    const auto offer = [&](Suggestion suggestion, const auto& change) {
      PlanRequest changed = request;
      change(changed.options);
      const bool fits = plan(changed).model.report.fits;
      if (fits) suggestions.push_back(std::move(suggestion));
      return fits;
    };
    const int64_t least = std::max<int64_t>(request.workload.least_context, 1);
    for (int64_t context = nearest.context / 2; request.options.context && context >= least;
         context /= 2) {
      if (offer({{"--context", std::to_string(context)}, "a context that fits"},
                [&](PlacementOptions& options) { options.context = context; }))
        break;
    }
    if (!request.options.offload) {
      offer({{"--offload"}, "keep the rest in slower memory or on disk"},
            [](PlacementOptions& options) { options.offload = true; });
    }
    constexpr int kTries = 6;
    for (int doublings = 0; doublings < kTries && machine.processes == 1; ++doublings) {
      PlacementOptions raised;
      std::vector<std::string> flags;
      for (const DevicePlan& device : pair.budgets) {
        const uint64_t mebibytes =
            ceil_div(device.budget_bytes + (nearest.shortfall_bytes << doublings), kMiB);
        raised.max_memory[device.name] = mebibytes * kMiB;
        flags.push_back(fmt::format("{}={}MiB", device.name, mebibytes));
      }
      if (offer({{kGivenBudget, join(flags, ",")}, "enough for the model and its drafter"},
                [&](PlacementOptions& options) { options.max_memory = raised.max_memory; }))
        break;
    }
    return suggestions;
  }
};

// The two plans run in one process, which starts each GPU only once.
uint64_t drafter_host_bytes(const Plan& drafter, const Plan& model, uint64_t program_bytes) {
  const std::vector<std::string> started = devices_in_use(model);
  uint64_t bytes = drafter.predicted_peak_rss_bytes - program_bytes;
  for (const DevicePlan& device : drafter.devices) {
    if (device.total_bytes() > 0 && !budget_of(device).name.is_host() &&
        std::ranges::count(started, device.name) > 0)
      bytes -= kHostBytesPerGpu;
  }
  return bytes;
}

}  // namespace

const ModelFiles& ModelFiles::State::drafter_files(const std::string& draft_model) {
  if (const auto found = drafter_files_.find(draft_model); found != drafter_files_.end())
    return found->second;
  std::shared_ptr<State> opened;
  if (draft_model.empty()) {
    if (!find_mtp_head(model_config(), checkpoint())) {
      fail("--speculate mtp needs a multi-token prediction head, and {} has none", quote(name()));
    }
    opened = std::make_shared<State>(source_, reporter_, Role::mtp_head);
  } else {
    opened = std::make_shared<State>(draft_model, "", reporter_, Role::draft_model);
    check_same_tokenizer(*this, *opened);
  }
  return drafter_files_.emplace(draft_model, ModelFiles(std::move(opened))).first->second;
}

ExecutionPlan ModelFiles::State::plan_with_drafter(PlanRequest request, const Machine& machine,
                                                   bool suggests) {
  const bool is_mtp = request.options.draft_model.empty();
  State& draft = FilesLoader(drafter_files(request.options.draft_model)).files();
  request.program_bytes += draft.program_bytes() - draft.bare_program_bytes();
  const PairPlanner planner{draft, machine, once_reporter_};
  PairPlanner::Pair pair = planner.plan(request);
  Plan& own = pair.model.report;
  Plan& drafter = pair.drafter;
  for (DevicePlan& device : own.devices) device.budget_source += ", less the drafter's share";
  if (!own.fits) {
    if (suggests) own.suggestions = planner.suggest(request, pair);
    return std::move(pair.model);
  }
  draft.finalize_plan(drafter);
  const uint64_t hidden_state_bytes =
      is_mtp ? (own.chunk_tokens + own.batch) * model_config().hidden * sizeof(float) : 0;
  const uint64_t draft_bytes =
      drafter_host_bytes(drafter, own, request.program_bytes) + hidden_state_bytes;
  own.host_overhead_bytes += draft_bytes;
  own.predicted_peak_rss_bytes += draft_bytes;

  SpeculationPlan& speculation = own.speculation.value();
  speculation.method = is_mtp ? DraftMethod::mtp : DraftMethod::draft_model;
  speculation.draft_cost = own.predicted_tokens_per_second / drafter.predicted_tokens_per_second;
  speculation.draft_plan = std::make_shared<const Plan>(std::move(drafter));
  constexpr double kTypicalAcceptance = 0.7;
  own.predicted_tokens_per_second /=
      time_per_drafted_token(1, speculation.draft_cost + speculation.verify_cost,
                             kTypicalAcceptance, own.max_draft_tokens);
  return std::move(pair.model);
}

ExecutionPlan ModelFiles::State::with_mtp_if_faster(PlanRequest request, const Machine& machine,
                                                    ExecutionPlan plain) {
  const Plan& before = plain.report;
  if (request.options.speculate != Speculate::automatic || !before.fits || !before.speculation ||
      before.substitutes != Substitutes::none || !find_mtp_head(model_config(), checkpoint()))
    return plain;
  request.options.speculate = Speculate::mtp;
  ExecutionPlan drafted;
  try {
    drafted = plan_with_drafter(request, machine, false);
  } catch (const InputError& error) {
    plain.report.notes.push_back(fmt::format("the MTP head is not used: {}", error.what()));
    return plain;
  }
  Plan& after = drafted.report;
  if (!after.fits || after.context < before.context || after.batch < before.batch) return plain;
  const Graph& head = *FilesLoader(drafter_files("")).files().graph();
  const auto tokens = static_cast<double>(request.workload.new_tokens);
  if (!speculation_pays(
          tokens / before.predicted_tokens_per_second,
          tokens / after.predicted_tokens_per_second + quantizing_seconds(head, after.threads)))
    return plain;
  after.speculate = Speculate::automatic;
  after.predicted_tokens_per_second = before.predicted_tokens_per_second;
  return drafted;
}

}  // namespace shardfit
