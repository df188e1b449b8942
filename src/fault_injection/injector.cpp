#include "fault_injection/injector.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/strings.h"
#include "fault_injection/faulty.h"

namespace shardfit::fault_injection {
namespace {

class ScriptedInjector final : public FaultInjector {
 public:
  explicit ScriptedInjector(const std::vector<FaultSpec>& faults) {
    for (const FaultSpec& fault : faults) triggers_.push_back({fault, &tokens});
  }

  std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                      const DeviceName& name) override {
    return make_faulty_device(std::move(device), name, triggers_);
  }
  std::unique_ptr<Communicator> wrap_communicator(std::unique_ptr<Communicator> communicator,
                                                  const RankContext& context) override {
    return make_faulty_communicator(std::move(communicator), context, triggers_);
  }

 private:
  std::vector<Trigger> triggers_;
};

}  // namespace

std::string script_from_environment() {
  return environment(kFaultVariable).value_or("");
}

std::shared_ptr<FaultInjector> make_injector(std::string_view script,
                                             std::span<const std::string> names,
                                             const Reporter& reporter) {
  const std::vector<FaultSpec> faults = parse_script(script);
  if (faults.empty()) return std::make_shared<FaultInjector>();
  for (const FaultSpec& fault : faults) {
    for (const DeviceName& name :
         {fault.device, fault.is_link_fault() ? fault.from : fault.device}) {
      if (std::ranges::count(names, name.text()) > 0) continue;
      reporter.warn(fmt::format("{} names {}, which is not in use", kFaultVariable, name.text()));
    }
  }
  return std::make_shared<ScriptedInjector>(faults);
}

}  // namespace shardfit::fault_injection
