#include "drill/drill.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/strings.h"
#include "drill/faulty.h"

namespace shardfit::drill {
namespace {

class Drill final : public FaultInjector {
 public:
  explicit Drill(const std::vector<Act>& acts) {
    for (const Act& act : acts) cues_.push_back({act, &tokens});
  }

  std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                      const DeviceName& name) override {
    return make_faulty_device(std::move(device), name, cues_);
  }
  std::unique_ptr<Communicator> wrap_communicator(std::unique_ptr<Communicator> link,
                                                  const RankContext& post) override {
    return make_faulty_link(std::move(link), post, cues_);
  }

 private:
  std::vector<Cue> cues_;
};

}  // namespace

std::string ordered_script() {
  return environment(kVariable).value_or("");
}

std::shared_ptr<FaultInjector> stage(std::string_view script, std::span<const std::string> names,
                                     const Reporter& reporter) {
  const std::vector<Act> acts = read_script(script);
  if (acts.empty()) return std::make_shared<FaultInjector>();
  for (const Act& act : acts) {
    for (const DeviceName& name : {act.device, act.is_of_link() ? act.from : act.device}) {
      if (std::ranges::count(names, name.text()) > 0) continue;
      reporter.warn(fmt::format("{} names {}, which is not in use", kVariable, name.text()));
    }
  }
  return std::make_shared<Drill>(acts);
}

}  // namespace shardfit::drill
