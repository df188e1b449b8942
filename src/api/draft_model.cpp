// Plans a model together with the smaller model that drafts its tokens.
#include "api/files_loader.h"
#include "api/job_state.h"
#include "base/error.h"
#include "plan/options.h"
#include "plan/search/cost_model.h"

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
  return own;
}

}  // namespace

const ModelFiles& ModelFiles::State::draft_files(const std::string& name) {
  if (!draft_files_ || FilesLoader(*draft_files_).files().name() != name) {
    if (Job::State::current())
      fail("the processes of a job run one model at a time, so they cannot run a --draft-model");
    ModelFiles opened(name, "", reporter_);
    check_same_tokenizer(*this, FilesLoader(opened).files());
    draft_files_ = std::move(opened);
  }
  return *draft_files_;
}

ExecutionPlan ModelFiles::State::plan_with_draft_model(PlanRequest request,
                                                       const Machine& machine) {
  State& draft = FilesLoader(draft_files(request.options.draft_model)).files();
  request.program_bytes += draft.program_bytes() - draft.bare_program_bytes();
  ExecutionPlan alone = plan_graph(request, machine, reporter_);
  if (!alone.report.fits) return alone;
  request.options.context = alone.report.context;
  request.options.batch = alone.report.batch;

  // The draft model runs several times for each token, so it is the first to get memory.
  PlanRequest first = request;
  first.graph = draft.graph();
  first.options = draft_options(request.options, *first.graph, alone.report);
  first.workload.scoring = false;
  first.has_priority = true;
  if (!request.options.kv_tokens &&
      alone.report.kv_tokens < alone.report.batch * alone.report.context)
    first.options.kv_tokens = alone.report.context;
  std::vector<ExecutionPlan> plans =
      plan_graphs(std::array{first, request}, machine, once_reporter_);
  Plan& own = plans.back().report;
  Plan& drafter = plans.front().report;
  own.notes = alone.report.notes;
  if (!drafter.fits) {
    own.fits = false;
    own.shortfall_bytes = drafter.shortfall_bytes;
    own.suggestions = drafter.suggestions;
    return std::move(plans.back());
  }
  for (DevicePlan& device : own.devices) device.budget_source = "its share with the draft model";
  draft.finalize_plan(drafter);
  const uint64_t draft_bytes = drafter.predicted_peak_rss_bytes - request.program_bytes;
  own.host_overhead_bytes += draft_bytes;
  own.predicted_peak_rss_bytes += draft_bytes;

  SpeculationPlan& speculation = own.speculation.value();
  speculation.method = DraftMethod::draft_model;
  speculation.draft_cost = own.predicted_tokens_per_second / drafter.predicted_tokens_per_second;
  speculation.draft_plan = std::make_shared<const Plan>(std::move(drafter));
  constexpr double kTypicalAcceptance = 0.7;
  own.predicted_tokens_per_second /=
      time_per_drafted_token(1, speculation.draft_cost + speculation.verify_cost,
                             kTypicalAcceptance, own.max_draft_tokens);
  return std::move(plans.back());
}

}  // namespace shardfit
