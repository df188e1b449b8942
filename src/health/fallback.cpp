#include "health/fallback.h"

#include <algorithm>

#include "base/error.h"
#include "plan/options.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

DeviceName name_of(const std::string& device) {
  return DeviceName::parse(device, "the plan");
}

// A draft model keeps its own memory and recovers by itself, so only the model's part is planned.
ExecutionPlan plan_keeping_drafter(PlacementOptions options, const Plan& plan,
                                   ModelLoader& loader) {
  const Workload workload{.batch = plan.batch,
                          .scoring = plan.logit_rows > plan.batch * (plan.max_draft_tokens + 1),
                          .has_conversations = plan.prompt_snapshots};
  options.draft_model.clear();
  if (plan.speculation) {
    options.speculate =
        plan.substitutes == Substitutes::none ? Speculate::ngram : Speculate::substitute;
    ExecutionPlan next = loader.plan(options, workload);
    if (plan.speculation->draft_plan) {
      next.report.speculation = plan.speculation;
      next.report.draft_model = plan.draft_model;
    }
    if (next.report.fits) return next;
  }
  options.speculate = Speculate::off;
  return loader.plan(options, workload);
}

}  // namespace

std::set<DeviceName> ruled_out_by(const Fault& fault, const Plan& plan) {
  if (fault.kind == Fault::Kind::bad_link) {
    const DeviceName from = name_of(fault.from);
    const DeviceName to = name_of(fault.to);
    return {from.is_host() == to.is_host() ? std::max(from, to) : std::min(from, to)};
  }
  std::set<DeviceName> names = {name_of(fault.device)};
  if (fault.kind != Fault::Kind::lost || names.begin()->is_host()) return names;
  for (const DevicePlan& device : plan.devices) {
    if (!name_of(device.name).is_host()) names.insert(name_of(device.name));
  }
  return names;
}

ExecutionPlan plan_without(const std::set<DeviceName>& ruled_out, const Plan& plan,
                           ModelLoader& loader) {
  // Using the host alongside a GPU counts as offload, unless the host was a rank.
  const bool spares_host = !plan.offload && plan.ranks.empty() &&
                           std::ranges::any_of(plan.devices, [](const DevicePlan& device) {
                             return device.budget_bytes > 0 && !name_of(device.name).is_host();
                           });
  PlacementOptions options = options_of(plan);
  options.max_memory.clear();
  options.batch.reset();
  options.kv_tokens.reset();
  options.tp = options.pp = 1;
  bool has_spared_host = false;
  for (const DevicePlan& device : plan.devices) {
    const DeviceName name = name_of(device.name);
    if (device.budget_bytes == 0 || ruled_out.contains(name)) continue;
    has_spared_host |= spares_host && name.is_host();
    if (!spares_host || !name.is_host()) options.max_memory[device.name] = device.budget_bytes;
  }
  const bool takes_spare = options.max_memory.empty() && plan.spare_host_bytes > 0;
  if (takes_spare) options.max_memory["cpu"] = plan.spare_host_bytes;
  if (options.max_memory.empty()) {
    fail<CheckError>(
        "{}", has_spared_host ? "--no-offload rules out the CPU" : "the plan has no other device");
  }

  ExecutionPlan next;
  next.report.fits = false;
  if (plan.tp > 1 && options.max_memory.size() > 1) {
    PlacementOptions ranks = options;
    ranks.tp = static_cast<int>(options.max_memory.size());
    if (plan.tp_source == "detected") ranks.tp_plan = "detect";
    try {
      next = plan_keeping_drafter(ranks, plan, loader);
    } catch (const InputError&) {
      // The config's tensor-parallel rules are invalid, and the first plan used a file's instead.
      next.report.fits = false;
    }
  }
  if (!next.report.fits) next = plan_keeping_drafter(options, plan, loader);
  if (!next.report.fits) {
    fail<CheckError>("on the other devices the model does not fit{}: memory is {} short",
                     plan.offload ? "" : " with --no-offload",
                     format_size(next.report.shortfall_bytes));
  }
  if (takes_spare) return next;
  next.report.spare_host_bytes = plan.spare_host_bytes;
  for (DevicePlan& device : next.report.devices) {
    device.budget_source =
        std::ranges::find(plan.devices, device.name, &DevicePlan::name)->budget_source;
  }
  return next;
}

std::vector<std::string> devices_in_use(const Plan& plan) {
  std::vector<std::string> names;
  for (const DevicePlan& device : plan.devices) {
    if (device.total_bytes() > 0) names.push_back(device.name);
  }
  return names;
}

}  // namespace shardfit
