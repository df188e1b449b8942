#include "plan/device_map.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

using Store = std::optional<DeviceName>;

Store read_store(const JsonField& field) {
  const std::string text = field.is<std::string>() ? field.string() : field.json().dump();
  if (ascii_lower(trim(text)) == kDisk) return std::nullopt;
  return DeviceName::parse(text, field.where());
}

std::string shown(const Store& store) {
  return store ? store->text() : kDisk;
}

class Keys {
 public:
  explicit Keys(const JsonField& document) {
    if (!document.is<Json::Object>()) {
      stores_[""] = read_store(document);
      return;
    }
    for (const auto& [key, field] : document.members()) stores_[key] = read_store(field);
  }

  /// The store of the nearest key at or above `name`, or null.
  const Store* covering(std::string name) {
    const Store* nearest = nullptr;
    while (true) {
      if (const auto found = stores_.find(name); found != stores_.end()) {
        known_.insert(name);
        if (nearest == nullptr) nearest = &found->second;
      }
      if (name.empty()) return nearest;
      const size_t dot = name.rfind('.');
      name.resize(dot == std::string::npos ? 0 : dot);
    }
  }

  void warn_of_unknown(const Reporter& reporter) const {
    for (const auto& entry : stores_) {
      // These modules have no weights, but the maps that accelerate makes name them.
      const std::string& key = entry.first;
      if (known_.contains(key) || key.ends_with(".rotary_emb") || key.ends_with(".act_fn"))
        continue;
      reporter.warn(fmt::format("the device map's key {} names no module", quote(key)));
    }
  }

 private:
  std::map<std::string, Store> stores_;
  std::set<std::string> known_;
};

std::vector<std::string> parameter_names(const Description& model, const Unit& unit) {
  // A tied parameter goes by a name of its own at each end.
  if (unit.steps.size() == 1) return {unit.module + ".weight"};
  std::vector<std::string> names;
  for (const Step& step : unit.steps) {
    for (const ParameterId id : step.parameters) names.push_back(model.parameters[id].name);
  }
  return names;
}

}  // namespace

DeviceMap read_device_map(const JsonField& document, const Description& model,
                          const Reporter& reporter) {
  Keys keys(document);
  DeviceMap map;
  for (const Unit& unit : model.units) {
    const Store* chosen = nullptr;
    for (const std::string& name : parameter_names(model, unit)) {
      const Store* store = keys.covering(name);
      if (store == nullptr && model.tied() && &unit == &model.units.back()) store = &map.front();
      if (store == nullptr) {
        fail("the device map gives no device for {}; add the key {}", name, quote(unit.module));
      }
      if (chosen != nullptr && *chosen != *store) {
        fail("the device map splits {} between {} and {}; a block stays on one device", unit.module,
             shown(*chosen), shown(*store));
      }
      chosen = store;
    }
    map.push_back(Store(*chosen));
  }
  keys.warn_of_unknown(reporter);
  if (model.tied() && map.front() != map.back()) {
    reporter.warn("the device map separates the tied embedding and head, so each gets a copy");
  }
  return map;
}

std::optional<Assignment> follow(Packing packing, const DeviceMap& map) {
  const std::vector<DeviceBudget>& devices = packing.devices();
  const auto index_of = [&](const DeviceName& name) {
    const auto found = std::ranges::find(devices, name, &DeviceBudget::name);
    if (found == devices.end()) {
      fail("the device map uses {}, which --devices or --max-memory leaves out", name.text());
    }
    return static_cast<int>(found - devices.begin());
  };
  const auto units = static_cast<int>(map.size());
  bool fits = true;
  for (int unit = 0; unit < units; ++unit) {
    if (map[unit]) fits &= packing.place(unit, {index_of(*map[unit])});
  }
  for (int unit = 0; fits && unit < units; ++unit) {
    if (map[unit]) continue;
    std::vector<int> order = {unit == 0 ? 0 : packing.homes()[unit - 1].device};
    for (const DeviceBudget& device : devices) order.push_back(index_of(device.name));
    size_t cursor = 0;
    fits = packing.place_next(unit, true, order, cursor);
  }
  return fits ? std::optional(packing.homes()) : std::nullopt;
}

}  // namespace shardfit
