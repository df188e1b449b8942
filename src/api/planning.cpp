// Implements `ModelFiles::plan`, `ModelFiles::check` and `plan_together`.
#include "api/files_loader.h"
#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "plan/options.h"

namespace shardfit {

PlanRequest ModelFiles::State::plan_request(const PlacementOptions& options,
                                            const Workload& workload) {
  if (workload.context)
    model_config();  // The inputs will be run, so a generic graph is not enough.
  return {graph(options), options, workload, program_bytes() + workload.input_bytes};
}

ExecutionPlan ModelFiles::State::plan(const PlacementOptions& options, const Workload& workload) {
  PlanRequest request = plan_request(options, workload);
  request.generates = true;
  Machine machine = observe_machine(reporter_);
  if (const std::shared_ptr<Job::State> job = Job::State::current(); job && !is_drafter()) {
    machine.processes = job->processes().size();
    machine.gather_rank_resources = [&, job] { return job->rank_resources(*this, options); };
  }
  ExecutionPlan planned =
      !options.draft_model.empty() || options.speculate == Speculate::mtp
          ? plan_with_drafter(request, machine, true)
          : with_mtp_if_faster(request, machine, plan_graph(request, machine, reporter_));
  finalize_plan(planned.report);
  return planned;
}

ExecutionPlan ModelFiles::State::check(const Plan& saved, const Workload& workload) {
  check_identity(saved);
  if (saved.trains) fail("the plan is for finetune; make one for this command");
  const std::shared_ptr<const Graph> model = graph(saved);
  ExecutionPlan counted = recount_plan(saved, model, program_bytes() + workload.input_bytes);
  Plan& report = counted.report;
  finalize_plan(report);
  // The saved plan reserved memory for its inputs.
  if (saved.host_overhead_bytes > report.host_overhead_bytes) {
    report.predicted_peak_rss_bytes += saved.host_overhead_bytes - report.host_overhead_bytes;
    report.host_overhead_bytes = saved.host_overhead_bytes;
  }
  report.fits &= saved.fits;
  report.suggestions.clear();  // They applied to the command that made the plan.
  return counted;
}

Plan ModelFiles::plan(const PlacementOptions& options, const Workload& workload) const {
  return state_->plan(options, workload).report;
}

Plan ModelFiles::check(const Plan& plan, const Workload& workload) const {
  return state_->check(plan, workload).report;
}

std::pair<Plan, Plan> plan_together(const ModelFiles& first, const ModelFiles& second,
                                    const PlacementOptions& options, const Workload& workload) {
  if (Job::State::current())
    fail("the processes of a job run one model at a time, so they cannot run a baseline");
  const std::array files = {&FilesLoader(first).files(), &FilesLoader(second).files()};
  const std::array requests = {
      files[0]->plan_request(options, workload),
      files[1]->plan_request(without(Option::changes_weights, options), workload)};
  std::vector<ExecutionPlan> plans =
      plan_graphs(requests, observe_machine(files[0]->reporter()), files[0]->once_reporter());
  for (size_t i = 0; i < plans.size(); ++i) {
    files[i]->finalize_plan(plans[i].report);
    for (DevicePlan& device : plans[i].report.devices)
      device.budget_source = "its share with another model";
  }
  return {plans[0].report, plans[1].report};
}

}  // namespace shardfit
