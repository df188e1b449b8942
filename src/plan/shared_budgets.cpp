// Divides the budgets among graphs that are loaded at the same time.
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "plan/planner.h"

namespace shardfit {
namespace {

using Plans = std::vector<ExecutionPlan>;

bool all_fit(const Plans& plans) {
  return std::ranges::all_of(plans, [](const ExecutionPlan& plan) { return plan.report.fits; });
}

// With shorter chunks, prefill is bound by reading the weights.
bool runs_at_full_speed(const ExecutionPlan& plan) {
  return plan.report.fits && !plan.placement.offloads() &&
         plan.report.chunk_tokens >= std::min<int64_t>(plan.report.context, 128);
}

bool saves_memory(const ExecutionPlan& plan) {
  return plan.report.recomputes || plan.placement.offloads();
}

struct BudgetDivider {
  std::span<const PlanRequest> requests;
  const Machine& machine;
  const Reporter& reporter;

  /// `alone` is the plan of the first graph within the whole budgets.
  Plans divide(const ExecutionPlan& alone) const {
    const std::vector<DevicePlan>& budgets = alone.report.devices;
    Plans first_come = in_turn(budgets, std::vector<double>(requests.size(), 1), {alone});
    if (requests.front().has_priority ? all_fit(first_come)
                                      : std::ranges::all_of(first_come, runs_at_full_speed))
      return first_come;
    Plans proportional = in_turn(budgets, fair_shares(budgets), {});
    // Streaming a teacher costs less than recomputing or streaming the model that is trained.
    const bool slows_training =
        requests.front().training && !saves_memory(alone) && saves_memory(proportional.front());
    return all_fit(first_come) && (slows_training || !all_fit(proportional)) ? first_come
                                                                             : proportional;
  }

  ExecutionPlan plan_within(PlanRequest request, const std::vector<DevicePlan>& budgets,
                            double share) const {
    PlacementOptions& options = request.options;
    // The ranks may have divided the host into shares that `--devices` does not name.
    if (budget_of(budgets.back()).name.is_host()) options.devices.clear();
    // A budget of 0 would leave a rank without its device.
    const int64_t least = options.tp.value_or(1) * options.pp > 1 ? 1 : 0;
    options.max_memory.clear();
    for (const DevicePlan& device : budgets) {
      options.max_memory[device.name] =
          std::max<int64_t>(least, std::llround(static_cast<double>(device.budget_bytes) * share));
    }
    return plan_graph(request, machine, reporter);
  }

  // Plans the graphs after those in `plans`. Each gets its share of what the earlier ones leave.
  Plans in_turn(std::vector<DevicePlan> left, const std::vector<double>& shares,
                Plans plans) const {
    std::map<std::string, std::vector<DevicePlan*>> users;
    plans.reserve(requests.size());  // `users` points into the plans.
    for (size_t index = 0; index < requests.size(); ++index) {
      if (index == plans.size()) plans.push_back(plan_within(requests[index], left, shares[index]));
      for (DevicePlan& device : plans[index].report.devices) {
        const auto whole = std::ranges::find(left, device.name, &DevicePlan::name);
        if (whole == left.end()) continue;
        device.budget_bytes =
            std::min({device.total_bytes(), device.budget_bytes, whole->budget_bytes});
        device.budget_source = whole->budget_source;
        whole->budget_bytes -= device.budget_bytes;
        users[device.name].push_back(&device);
      }
    }
    // The unused memory is divided evenly, so that each graph has room to recover from a fault.
    for (const DevicePlan& unused : left) {
      const std::vector<DevicePlan*>& all = users[unused.name];
      for (int64_t i = 0; i < std::ssize(all); ++i) {
        all[i]->budget_bytes +=
            even_part(static_cast<int64_t>(unused.budget_bytes), 1, i, std::ssize(all)).size();
      }
    }
    return plans;
  }

  /// Returns the least memory in which a graph runs on one device.
  double min_bytes(PlanRequest request, bool offload) const {
    PlacementOptions& options = request.options;
    options.devices.clear();
    options.max_memory = {{"cpu", 0}};
    options.device_map = options.tp_plan = "auto";
    options.tp = options.pp = 1;
    options.offload &= offload;
    request.device_map.clear();
    return static_cast<double>(plan_graph(request, machine, {}).report.shortfall_bytes);
  }

  // Each graph gets its minimum. The rest is divided by what each lacks of being resident.
  std::vector<double> fair_shares(const std::vector<DevicePlan>& budgets) const {
    double budget = 0;
    for (const DevicePlan& device : budgets) budget += static_cast<double>(device.budget_bytes);
    std::vector<double> least;
    std::vector<double> resident;
    for (const PlanRequest& request : requests) {
      least.push_back(min_bytes(request, true));
      resident.push_back(min_bytes(request, false));
    }
    const double all_least = std::reduce(least.begin(), least.end());
    const double all_resident = std::reduce(resident.begin(), resident.end());
    const double filled = budget >= all_resident ? 1
                          : budget <= all_least  ? 0
                                                : (budget - all_least) / (all_resident - all_least);
    std::vector<double> shares(requests.size());
    double from_here_on = 0;
    for (size_t index = shares.size(); index-- > 0;) {
      const double bytes = std::lerp(least[index], resident[index], filled);
      from_here_on += bytes;
      shares[index] = bytes / from_here_on;
    }
    return shares;
  }
};

}  // namespace

Plans plan_graphs(std::span<const PlanRequest> requests, const Machine& machine,
                  const Reporter& reporter) {
  const ExecutionPlan alone = plan_graph(requests.front(), machine, reporter);
  if (requests.size() == 1) return {alone};
  const BudgetDivider divider{requests, machine, reporter};
  Plans plans = divider.divide(alone);
  if (all_fit(plans)) return plans;

  Plan& report = plans.front().report;
  report.fits = false;
  report.suggestions.clear();  // They would hold for the first graph's share alone.
  report.shortfall_bytes = 0;
  // Devices are matched by name, because `--tp auto` may give the graphs different ones.
  std::map<std::string, uint64_t> needs;
  for (const ExecutionPlan& plan : plans) {
    for (const DevicePlan& device : plan.report.devices) needs[device.name] += device.total_bytes();
  }
  std::vector<DevicePlan> raised = alone.report.devices;
  std::vector<std::string> flags;
  for (DevicePlan& whole : raised) {
    const uint64_t needed = needs[whole.name];
    report.shortfall_bytes += needed - std::min(needed, whole.budget_bytes);
    whole.budget_bytes = std::max(whole.budget_bytes, round_up(needed, kKiB));
    flags.push_back(fmt::format("{}={}", whole.name, whole.budget_bytes));
  }
  if (all_fit(divider.divide(divider.plan_within(requests.front(), raised, 1))))
    report.suggestions.push_back({{kGivenBudget, join(flags, ",")}, "enough for both models"});
  return plans;
}

}  // namespace shardfit
