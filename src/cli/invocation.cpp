#include "cli/invocation.h"

#include "base/error.h"
#include "base/faults.h"
#include "base/strings.h"
#include "cli/plan_view.h"
#include "plan/options.h"

namespace shardfit::cli {

Json::Object generation_fields(const Generation& generation) {
  Json speculation;
  if (const std::optional<SpeculationResult>& result = generation.speculation) {
    speculation = Json::Object{{"method", kDraftMethodNames[static_cast<size_t>(result->method)]},
                               {"drafted", result->drafted},
                               {"accepted", result->accepted}};
  }
  return {{"text", generation.text},
          {"token_ids", Json::array_of(generation.token_ids)},
          {"prompt_token_ids", Json::array_of(generation.prompt_token_ids)},
          {"finish_reason", generation.finish_reason == FinishReason::stop ? "stop" : "length"},
          {"recoveries", recoveries_json(generation.recoveries)},
          {"speculation", std::move(speculation)}};
}

Invocation::Invocation(const Arguments& arguments, Reporter reporter)
    : arguments_(arguments), files_(arguments.model, arguments.revision, std::move(reporter)) {
  if (arguments.plan_file) saved_plan_ = Plan::read(*arguments.plan_file);
  files_ = files_.with_adapter(adapter());
}

std::optional<int64_t> Invocation::context() const {
  return saved_plan_ ? saved_plan_->context : arguments_.placement.context;
}

Plan Invocation::choose_plan(const Workload& workload) const {
  return saved_plan_ ? files_.check(*saved_plan_, workload)
                     : files_.plan(arguments_.placement, workload);
}

Plan Invocation::plan(const Workload& workload) const {
  Plan chosen = choose_plan(workload);
  print_notes(chosen);
  return chosen;
}

void Invocation::print_notes(const Plan& plan) {
  for (const std::string& note : plan.notes)
    print_stderr(fmt::format("note: {}\n", printable(note)));
}

void Invocation::print_if_split(const Plan& plan) {
  if (plan.fits && (plan.devices.size() > 1 || plan.offloaded_bytes > 0))
    print_stderr(render_plan(plan) + "\n");
}

Model Invocation::load(const ModelFiles& files, const Plan& plan) const {
  print_if_split(plan);
  return {files, plan, arguments_.checks};
}

void Invocation::print_json(Json::Object fields) const {
  if (const auto commit = files_.commit()) fields.emplace_back("commit", *commit);
  print(Json(std::move(fields)).dump() + "\n");
}

void Invocation::print_json(Json::Object fields, std::span<const Recovery> recoveries) const {
  fields.emplace_back("recoveries", recoveries_json(recoveries));
  print_json(std::move(fields));
}

}  // namespace shardfit::cli
