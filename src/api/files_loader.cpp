#include "api/files_loader.h"

#include "api/job_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "device/cpu/isa.h"
#include "fault_injection/injector.h"
#include "health/fallback.h"
#include "runtime/executor.h"
#include "runtime/open_devices.h"
#include "runtime/ranks.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

void check_processes(const Plan& plan, Job::State* job) {
  const int ranks = plan.tp * plan.pp;
  if (job != nullptr && job->processes().size() != ranks) {
    fail("the launcher has started {} processes, but the plan has {} {}", job->processes().size(),
         ranks, ranks == 1 ? "rank" : "ranks");
  }
  if (job != nullptr || plan.ranks.empty() || plan.ranks.front().host.empty()) return;
  fail("the plan gives each of {0} processes a budget; start them with mpirun -n {0}", ranks);
}

void warn_if_memory_is_short(const Plan& plan, const Reporter& reporter) {
  const AvailableMemory memory = observe_machine(reporter).memory;
  if (plan.predicted_peak_rss_bytes - plan.host_overhead_bytes <= memory.bytes) return;
  reporter.warn(fmt::format(
      "the plan may take {}, but only {} is free ({}); a lower --max-memory streams from disk "
      "instead",
      format_size(plan.predicted_peak_rss_bytes), format_size(memory.bytes), memory.source));
}

}  // namespace

FilesLoader::FilesLoader(const ModelFiles& files)
    : files_(files), kernels_(cpu::choose_kernels(reporter())) {}

bool FilesLoader::is_multi_process() const {
  return Job::State::current() != nullptr && !files().is_drafter();
}

ExecutionPlan FilesLoader::validate_plan(const Plan& given) const {
  files().model_config();  // Refuses a family that cannot be run, whether or not it would fit.
  if (!given.fits) throw DoesNotFitError(given);
  ExecutionPlan checked = files().check(given, {});
  if (!checked.report.fits) throw DoesNotFitError(checked.report);
  check_processes(checked.report, is_multi_process() ? Job::State::current().get() : nullptr);
  if (is_multi_process()) return checked;  // Each rank checks its own device.
  Placement named;
  for (const DevicePlan& device : checked.report.devices)
    named.devices.push_back(budget_of(device));
  check_devices_exist(named);
  return checked;
}

void FilesLoader::fetch(ExecutionPlan& plan) const {
  const bool was_local = files().checkpoint().is_local();
  if (is_multi_process()) {
    Job::State::current()->fetch(files(), plan.report);
  } else {
    files().fetch_weights();
  }
  if (!was_local) plan = validate_plan(plan.report);
}

RuntimeEnv FilesLoader::runtime_env_for(const Plan& plan, bool checks) const {
  return {&kernels_,
          {.enabled = checks},
          fault_injection::make_injector(fault_injection::script_from_environment(),
                                         devices_in_use(plan), reporter())};
}

std::unique_ptr<Runner> FilesLoader::load(const ExecutionPlan& plan, const RuntimeEnv& env) {
  if (is_multi_process()) return Job::State::current()->load(files(), plan, env);
  warn_if_memory_is_short(plan.report, reporter());
  if (plan.parallel)
    return make_threaded_leader(
        plan.graph, *plan.parallel, env, [&] { return open_shards(); }, reporter());
  const Placement& placement = plan.placement;
  if (placement.uses_gpu() && placement.config.gpu_workspace == 0) {
    reporter().warn("the plan gives its GPUs no workspace, so they are slow; plan again");
  }
  return std::make_unique<Executor>(plan.graph, placement,
                                    open_devices(*plan.graph, placement, env), open_shards(),
                                    reporter(), env.checks);
}

}  // namespace shardfit
