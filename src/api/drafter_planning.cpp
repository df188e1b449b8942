// Plans a model together with the draft model or MTP head that drafts its tokens.
#include "api/files_loader.h"
#include "api/job_state.h"
#include "base/error.h"
#include "plan/options.h"
#include "plan/search/cost_model.h"
#include "plan/search/generation.h"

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
  if (draft.config.learned_positions)
    own.context = std::min(alone.context, draft.config.context_limit);
  if (!options.kv_tokens && alone.kv_tokens < alone.batch * alone.context)
    own.kv_tokens = alone.context;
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

ExecutionPlan ModelFiles::State::plan_with_drafter(PlanRequest request, const Machine& machine) {
  const bool is_mtp = request.options.draft_model.empty();
  State& draft = FilesLoader(drafter_files(request.options.draft_model)).files();
  request.program_bytes += draft.program_bytes() - draft.bare_program_bytes();
  ExecutionPlan alone = plan_graph(request, machine, once_reporter_);
  if (!alone.report.fits) return alone;
  request.options.context = alone.report.context;
  request.options.batch = alone.report.batch;

  // The drafter runs several times for each token, so it is the first to get memory.
  PlanRequest first = request;
  first.options = draft_options(request.options, *draft.graph(), alone.report);
  first.graph = draft.graph(first.options);
  first.workload.scoring = false;
  first.has_priority = true;
  std::vector<ExecutionPlan> plans =
      machine.processes > 1 ? plan_on_rank_0(first, request, machine, once_reporter_)
                            : plan_graphs(std::array{first, request}, machine, once_reporter_);
  Plan& own = plans.back().report;
  Plan& drafter = plans.front().report;
  own.notes = alone.report.notes;
  if (!drafter.fits) {
    own.fits = false;
    own.shortfall_bytes = drafter.shortfall_bytes;
    own.suggestions = drafter.suggestions;
  }
  if (!own.fits) return std::move(plans.back());
  for (DevicePlan& device : own.devices) device.budget_source = "its share with the drafter";
  draft.finalize_plan(drafter);
  const uint64_t hidden_state_bytes =
      is_mtp ? (own.chunk_tokens + own.batch) * model_config().hidden * sizeof(float) : 0;
  const uint64_t draft_bytes =
      drafter.predicted_peak_rss_bytes - request.program_bytes + hidden_state_bytes;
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
  return std::move(plans.back());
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
    drafted = plan_with_drafter(request, machine);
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
