// Implements `plan_together`, which divides the budgets between a model and its baseline.

#include <algorithm>
#include <cmath>

#include "api/job_state.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/numeric.h"
#include "base/strings.h"
#include "shardfit/model_files.h"

namespace shardfit {
namespace {

/// The minimum memory of a model on one device, with and without the offload that the options
/// allow.
struct MinMemory {
  MinMemory(const ModelFiles& files, PlacementOptions options, const Workload& workload) {
    options.devices.clear();
    options.max_memory = {{"cpu", 0}};
    options.device_map = options.tp_plan = "auto";
    options.tp = options.pp = 1;
    least = static_cast<double>(files.plan(options, workload).shortfall_bytes);
    options.offload = false;
    resident = static_cast<double>(files.plan(options, workload).shortfall_bytes);
  }

  double least = 0;
  double resident = 0;
};

PlacementOptions unquantized(PlacementOptions options) {
  options.quantize = options.quantize_head = options.adapter = "";
  options.group_size.reset();
  return options;
}

// Each model gets its minimum. The rest is divided by how much each lacks to be fully resident.
double first_share(const MinMemory& first, const MinMemory& second, double budget) {
  const double least = first.least + second.least;
  const double resident = first.resident + second.resident;
  if (budget >= resident) return first.resident / resident;
  if (budget <= least) return first.least / least;
  return (first.least + (budget - least) * (first.resident - first.least) / (resident - least)) /
         budget;
}

class JointPlanner {
 public:
  JointPlanner(const ModelFiles& first, const ModelFiles& second, const PlacementOptions& options,
               const Workload& workload)
      : first_(first),
        second_(second),
        options_(options),
        workload_(workload),
        first_needs_(first, options, workload),
        second_needs_(second, unquantized(options), workload) {}

  std::pair<Plan, Plan> plan(const std::vector<DevicePlan>& budgets) const {
    double total = 0;
    for (const DevicePlan& device : budgets) total += static_cast<double>(device.budget_bytes);
    const double share = first_share(first_needs_, second_needs_, total);

    PlacementOptions part = options_;
    part.max_memory.clear();
    for (const DevicePlan& device : budgets) {
      part.max_memory[device.name] = std::llround(static_cast<double>(device.budget_bytes) * share);
    }
    Plan first = first_.plan(part, workload_);
    for (size_t i = 0; i < budgets.size(); ++i) {
      const DevicePlan& used = first.devices[i];
      part.max_memory[used.name] =
          budgets[i].budget_bytes - std::min(used.total_bytes(), used.budget_bytes);
    }
    return {std::move(first), second_.plan(unquantized(part), workload_)};
  }

 private:
  const ModelFiles& first_;
  const ModelFiles& second_;
  const PlacementOptions& options_;
  const Workload& workload_;
  MinMemory first_needs_;
  MinMemory second_needs_;
};

}  // namespace

std::pair<Plan, Plan> plan_together(const ModelFiles& first, const ModelFiles& second,
                                    const PlacementOptions& options, const Workload& workload) {
  if (Job::State::current())
    fail("the processes of a job run one model at a time, so not a baseline");
  const JointPlanner planner(first, second, options, workload);
  std::vector<DevicePlan> budgets = first.plan(options, workload).devices;
  auto [ours, theirs] = planner.plan(budgets);
  for (Plan* plan : {&ours, &theirs}) {
    plan->suggestions.clear();  // They would hold for one model's part alone.
    for (DevicePlan& device : plan->devices) device.budget_source = "its share with another model";
  }
  if (ours.fits && theirs.fits) return {ours, theirs};

  ours.fits = false;
  ours.shortfall_bytes += theirs.shortfall_bytes;
  std::vector<std::string> raised;
  for (size_t i = 0; i < budgets.size(); ++i) {
    uint64_t& bytes = budgets[i].budget_bytes;
    bytes = std::max(
        bytes, round_up(ours.devices[i].total_bytes() + theirs.devices[i].total_bytes(), kKiB));
    raised.push_back(fmt::format("{}={}", budgets[i].name, bytes));
  }
  if (const auto again = planner.plan(budgets); again.first.fits && again.second.fits) {
    ours.suggestions.push_back({{"--max-memory", join(raised, ",")}, "enough for both models"});
  }
  return {ours, theirs};
}

}  // namespace shardfit
