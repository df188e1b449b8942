#include "plan/search/device_map.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/error.h"

namespace shardfit {
namespace {

using StorageDevice = std::optional<DeviceName>;

StorageDevice read_storage_device(const JsonField& field) {
  const std::string text = field.is<std::string>() ? field.string() : field.json().dump();
  if (is_disk(text)) return std::nullopt;
  return DeviceName::parse(text, field.where());
}

std::string storage_name(const StorageDevice& store) {
  return store ? store->text() : kDisk;
}

class DeviceMapKeys {
 public:
  explicit DeviceMapKeys(const JsonField& document) {
    if (!document.is<Json::Object>()) {
      stores_[""] = read_storage_device(document);
      return;
    }
    for (const auto& [key, field] : document.members()) stores_[key] = read_storage_device(field);
  }

  /// Returns the device of the most specific key that covers `name`, or null.
  const StorageDevice* lookup(std::string name) {
    const StorageDevice* nearest = nullptr;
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

  void warn_about_unknown_keys(const Graph& model, const Reporter& reporter) const {
    // These modules have no weights, but the maps that accelerate makes name them.
    constexpr std::array kWeightless = {".rotary_emb", ".rotary_emb_local", ".act_fn", ".drop",
                                        ".emb_dropout"};
    for (const auto& entry : stores_) {
      const std::string& key = entry.first;
      const auto is_in = [&](const UnusedModule& idle) { return key.starts_with(idle.name); };
      if (known_.contains(key) || std::ranges::any_of(model.unused_modules, is_in) ||
          std::ranges::any_of(kWeightless, [&](const char* end) { return key.ends_with(end); })) {
        continue;
      }
      reporter.warn(fmt::format("the device map's key {} names no module", quote(key)));
    }
  }

 private:
  std::map<std::string, StorageDevice> stores_;
  std::set<std::string> known_;
};

std::vector<std::string> parameter_names(const Graph& model, const PlacementUnit& unit) {
  // A tied weight has one name as the embedding and another as the LM head.
  if (&unit == &model.units.front() || &unit == &model.units.back()) {
    return {unit.module + ".weight"};
  }
  std::vector<std::string> names;
  // transformers fuses the experts, however the checkpoint stores them.
  if (unit.is_experts()) {
    const auto& experts = std::get<node::MoeFfn>(unit.nodes.front().kind);
    for (const char* weight : {".gate_up_proj", ".down_proj"}) {
      names.push_back(unit.module + weight);
      if (experts.projections.front().bias) names.push_back(unit.module + weight + "_bias");
    }
    return names;
  }
  for (const Node& node : unit.nodes) {
    for (const ParameterId id : node.parameters) names.push_back(model.parameters[id].name);
  }
  return names;
}

}  // namespace

DeviceMap read_device_map(const JsonField& document, const Graph& model, const Reporter& reporter) {
  DeviceMapKeys keys(document);
  DeviceMap map;
  for (const PlacementUnit& unit : model.units) {
    if (unit.module.empty()) {  // The unit has no weights, so it needs no storage.
      map.emplace_back();
      continue;
    }
    // The lookup marks the children's keys as known.
    for (const std::string& child : unit.children) keys.lookup(child);
    const StorageDevice* chosen = nullptr;
    for (const std::string& name : parameter_names(model, unit)) {
      const StorageDevice* store = keys.lookup(name);
      if (store == nullptr && model.tied() && &unit == &model.units.back()) store = &map.front();
      if (store == nullptr) {
        fail("the device map gives no device for {}; add the key {}", name, quote(unit.module));
      }
      if (chosen != nullptr && *chosen != *store) {
        fail("the device map splits {} between {} and {}; {}", unit.module, storage_name(*chosen),
             storage_name(*store),
             unit.is_experts() ? "the experts of a layer stay together"
                               : "only a block's experts can be placed separately");
      }
      chosen = store;
    }
    map.push_back(StorageDevice(*chosen));
  }
  keys.warn_about_unknown_keys(model, reporter);
  if (model.tied() && map.front() != map.back()) {
    reporter.warn("the device map separates the tied embedding and LM head, so each gets a copy");
  }
  return map;
}

DeviceMap device_map_of(const Plan& plan, const Graph& model, const Reporter& reporter) {
  Json::Object stores;
  for (const ModulePlacement& entry : plan.placements)
    stores.emplace_back(entry.module, entry.stored);
  const Json document = std::move(stores);
  return read_device_map({document, "the plan"}, model, reporter);
}

std::optional<Packing> apply_device_map(Packing packing, const DeviceMap& map) {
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
    std::vector<int> order = {unit == 0 ? 0 : packing.assignment()[unit - 1].device};
    for (const DeviceBudget& device : devices) order.push_back(index_of(device.name));
    size_t cursor = 0;
    fits = packing.place_next(unit, true, order, cursor);
  }
  return fits ? std::optional(std::move(packing)) : std::nullopt;
}

}  // namespace shardfit
