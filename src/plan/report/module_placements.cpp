// Converts between unit placements and the list of named modules in the public `Plan`.

#include <algorithm>

#include "base/error.h"
#include "plan/placement.h"

namespace shardfit {
namespace {

UnitPlacement unit_placement_of(const ModulePlacement& entry,
                                const std::vector<DeviceBudget>& devices) {
  const auto index_of = [&](const std::string& name) {
    const auto found = std::ranges::find_if(
        devices, [&](const DeviceBudget& device) { return device.name.text() == name; });
    if (found == devices.end()) {
      fail("the plan puts {} on {}, which is not among its devices", entry.module, quote(name));
    }
    return static_cast<int>(found - devices.begin());
  };
  UnitPlacement unit_placement{index_of(entry.decode), entry.stored == kDisk};
  if (!unit_placement.streamed && entry.stored != entry.decode)
    unit_placement.storage_device = index_of(entry.stored);
  if (entry.prefill != entry.decode) unit_placement.prefill_device = index_of(entry.prefill);

  // Only the host may store weights for another device, or leave its prefill to another device.
  const bool has_separate_prefill = unit_placement.prefill_device != UnitPlacement::kSame;
  const int storage_device =
      has_separate_prefill ? unit_placement.device : unit_placement.storage_device;
  if ((has_separate_prefill && unit_placement.storage_device != UnitPlacement::kSame) ||
      (storage_device != UnitPlacement::kSame && !devices[storage_device].name.is_host())) {
    fail(
        "the plan stores {} on {}, with prefill on {} and decode on {}; weights can leave only the "
        "disk or the host, and prefill can differ only from a decode on the host that stores them",
        entry.module, quote(entry.stored), quote(entry.prefill), quote(entry.decode));
  }
  return unit_placement;
}

bool has_experts(const Graph& model, size_t unit) {
  return unit + 1 < model.units.size() && model.units[unit + 1].is_experts();
}

}  // namespace

std::vector<ModulePlacement> module_placements(const Graph& model, const Assignment& assignment,
                                               const std::vector<DeviceBudget>& devices) {
  std::vector<ModulePlacement> entries;
  for (size_t unit = 0; unit < assignment.size(); ++unit) {
    const UnitPlacement unit_placement = assignment[unit];
    const auto add = [&](const std::string& module) {
      entries.push_back(
          {module,
           unit_placement.streamed ? kDisk : devices[unit_placement.stored_on()].name.text(),
           devices[unit_placement.device_for(Phase::prefill)].name.text(),
           devices[unit_placement.device].name.text()});
    };
    if (has_experts(model, unit) ? assignment[unit + 1] != unit_placement
                                 : !model.units[unit].children.empty()) {
      std::ranges::for_each(model.units[unit].children, add);
      continue;
    }
    if (!model.units[unit].module.empty()) add(model.units[unit].module);
    if (has_experts(model, unit)) ++unit;
  }
  return entries;
}

Assignment read_assignment(const Graph& model, const std::vector<ModulePlacement>& entries,
                           const std::vector<DeviceBudget>& devices) {
  auto next = entries.begin();
  const auto take = [&](const std::string& module) {
    if (next == entries.end()) fail("the plan places too few modules: it lacks {}", module);
    if (next->module != module) fail("the plan has {} in place of {}", quote(next->module), module);
    return unit_placement_of(*next++, devices);
  };
  Assignment assignment;
  while (assignment.size() < model.units.size()) {
    const PlacementUnit& unit = model.units[assignment.size()];
    if (unit.children.empty() || next == entries.end() || next->module == unit.module) {
      assignment.insert(assignment.end(), has_experts(model, assignment.size()) ? 2 : 1,
                        take(unit.module));
      continue;
    }
    assignment.push_back(take(unit.children.front()));
    for (size_t child = 1; child < unit.children.size(); ++child) {
      if (take(unit.children[child]) == assignment.back()) continue;
      fail("the plan splits {}; only a block's experts can be placed separately", unit.module);
    }
  }
  if (next != entries.end()) fail("the plan places {}, which the model lacks", quote(next->module));
  return assignment;
}

}  // namespace shardfit
