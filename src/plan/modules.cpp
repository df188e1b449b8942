#include "plan/modules.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {
namespace {

Home home_of(const ModulePlacement& entry, const std::vector<DeviceBudget>& devices) {
  const auto index_of = [&](const std::string& name) {
    const auto found = std::ranges::find_if(
        devices, [&](const DeviceBudget& device) { return device.name.text() == name; });
    if (found == devices.end()) {
      fail("the plan puts {} on {}, which is not among its devices", entry.module, quote(name));
    }
    return static_cast<int>(found - devices.begin());
  };
  Home home{index_of(entry.decode), entry.stored == kDisk};
  if (!home.streamed && entry.stored != entry.decode) home.lender = index_of(entry.stored);
  if (entry.prefill != entry.decode) home.prefill = index_of(entry.prefill);

  // Only the host lends: weights to the device that runs them, or all to one that takes prefill.
  const bool two_routes = home.prefill != Home::kSame;
  const int lender = two_routes ? home.device : home.lender;
  if ((two_routes && home.lender != Home::kSame) ||
      (lender != Home::kSame && !devices[lender].name.is_host())) {
    fail(
        "the plan stores {} on {}, with prefill on {} and decode on {}; weights can leave only the "
        "disk or the host, and prefill can differ only from a decode on the host that stores them",
        entry.module, quote(entry.stored), quote(entry.prefill), quote(entry.decode));
  }
  return home;
}

bool has_experts(const Graph& model, size_t unit) {
  return unit + 1 < model.units.size() && model.units[unit + 1].is_experts();
}

}  // namespace

std::vector<ModulePlacement> list_modules(const Graph& model, const Assignment& homes,
                                          const std::vector<DeviceBudget>& devices) {
  std::vector<ModulePlacement> entries;
  for (size_t unit = 0; unit < homes.size(); ++unit) {
    const Home home = homes[unit];
    const auto add = [&](const std::string& module) {
      entries.push_back({module, home.streamed ? kDisk : devices[home.store()].name.text(),
                         devices[home.runner(Phase::prefill)].name.text(),
                         devices[home.device].name.text()});
    };
    if (has_experts(model, unit) ? homes[unit + 1] != home : !model.units[unit].children.empty()) {
      std::ranges::for_each(model.units[unit].children, add);
      continue;
    }
    if (!model.units[unit].module.empty()) add(model.units[unit].module);
    if (has_experts(model, unit)) ++unit;
  }
  return entries;
}

Assignment read_homes(const Graph& model, const std::vector<ModulePlacement>& entries,
                      const std::vector<DeviceBudget>& devices) {
  auto next = entries.begin();
  const auto take = [&](const std::string& module) {
    if (next == entries.end()) fail("the plan places too few modules: it lacks {}", module);
    if (next->module != module) fail("the plan has {} in place of {}", quote(next->module), module);
    return home_of(*next++, devices);
  };
  Assignment homes;
  while (homes.size() < model.units.size()) {
    const PlacementUnit& unit = model.units[homes.size()];
    if (unit.children.empty() || next == entries.end() || next->module == unit.module) {
      homes.insert(homes.end(), has_experts(model, homes.size()) ? 2 : 1, take(unit.module));
      continue;
    }
    homes.push_back(take(unit.children.front()));
    for (size_t child = 1; child < unit.children.size(); ++child) {
      if (take(unit.children[child]) == homes.back()) continue;
      fail("the plan splits {}; only a block's experts can lie apart", unit.module);
    }
  }
  if (next != entries.end()) fail("the plan places {}, which the model lacks", quote(next->module));
  return homes;
}

}  // namespace shardfit
