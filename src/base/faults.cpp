#include "base/faults.h"

#include <algorithm>
#include <array>

#include "base/strings.h"

namespace shardfit {
namespace {

// These names are in the order of Fault::Kind and Recovery::Action.
constexpr std::array kKindNames = {"bad_link", "miscompute", "lost"};
constexpr std::array kActionNames = {"stage_through_host", "replan", "reload"};

Json fault_json(const Fault& fault) {
  const char* kind = kKindNames[static_cast<size_t>(fault.kind)];
  if (fault.kind != Fault::Kind::bad_link) {
    return Json::Object{{"kind", kind}, {"device", fault.device}};
  }
  return Json::Object{{"kind", kind}, {"from", fault.from}, {"to", fault.to}};
}

}  // namespace

void throw_fault_error(const std::string& message, std::vector<Fault> faults) {
  constexpr std::string_view kGpu = "cuda:";
  for (const Fault& fault : faults) {
    if (fault.kind != Fault::Kind::lost || !fault.device.starts_with(kGpu)) continue;
    throw DeviceLostError(message, std::stoi(fault.device.substr(kGpu.size())), faults);
  }
  throw FaultError(message, std::move(faults));
}

void FaultCollector::add(const Fault& fault, std::string symptom) {
  faults_.push_back(fault);
  symptoms_.push_back(std::move(symptom));
}

void FaultCollector::throw_if_any() const {
  if (!faults_.empty()) throw_fault_error(join(symptoms_, ", and "), faults_);
}

Json faults_json(std::span<const Fault> faults) {
  Json::Array list(faults.size());
  std::ranges::transform(faults, list.begin(), fault_json);
  return list;
}

Json recoveries_json(std::span<const Recovery> recoveries) {
  Json::Array list;
  for (const Recovery& recovery : recoveries) {
    list.emplace_back(fault_json(recovery.fault))
        .set("action", kActionNames[static_cast<size_t>(recovery.action)]);
  }
  return list;
}

std::vector<Fault> read_faults(const JsonField& list) {
  std::vector<Fault> faults;
  for (const JsonField& fault : list.items()) {
    const auto* kind = std::find(kKindNames.begin(), kKindNames.end(), fault["kind"].string());
    if (kind == kKindNames.end()) fault["kind"].reject("is no kind of fault");
    faults.push_back({static_cast<Fault::Kind>(kind - kKindNames.begin()),
                      fault["device"].string_or(""), fault["from"].string_or(""),
                      fault["to"].string_or("")});
  }
  return faults;
}

}  // namespace shardfit
