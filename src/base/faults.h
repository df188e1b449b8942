// Creates, collects, throws and serializes faults of devices and of the links between them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "shardfit/error.h"

namespace shardfit {

inline Fault bad_link(std::string from, std::string to) {
  return {Fault::Kind::bad_link, "", std::move(from), std::move(to)};
}
inline Fault miscompute(std::string device) {
  return {Fault::Kind::miscompute, std::move(device)};
}

/// Throws a DeviceLostError if `faults` includes a lost GPU, and a FaultError otherwise.
[[noreturn]] void throw_fault_error(const std::string& message, std::vector<Fault> faults);

/// Collects faults, so that a single error can report all of them.
class FaultCollector {
 public:
  void add(const Fault& fault, std::string symptom);
  void throw_if_any() const;

 private:
  std::vector<Fault> faults_;
  std::vector<std::string> symptoms_;
};

Json faults_json(std::span<const Fault> faults);
Json recoveries_json(std::span<const Recovery> recoveries);
std::vector<Fault> read_faults(const JsonField& list);

}  // namespace shardfit
