#include "runtime/open_devices.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/topology.h"
#include "device/cpu/cpu_device.h"
#include "device/reference/reference_device.h"

namespace shardfit {
namespace {

// The shares of a layer split take turns, so all that lie on one node have all of its cores.
class CpuShares {
 public:
  explicit CpuShares(int threads) : threads_(threads) {}

  std::unique_ptr<Device> open(const DeviceName& name, const cpu::Kernels& kernels) {
    const std::vector<int> cores = numa_node_cores();
    std::optional<int> node;
    if (name.index >= 0 && cores.size() > 1) node = name.index % static_cast<int>(cores.size());
    std::shared_ptr<ThreadPool>& pool = pools_[node];
    if (!pool) {
      pool =
          std::make_shared<ThreadPool>(node ? std::min(threads_, cores[*node]) : threads_, [node] {
            if (node) bind_thread_to_node(*node);
          });
    }
    return make_cpu_device(kernels, pool, node);
  }

 private:
  int threads_;
  std::map<std::optional<int>, std::shared_ptr<ThreadPool>> pools_;
};

}  // namespace

void check_devices_exist(const Placement& placement) {
  for (const DeviceBudget& device : placement.devices) {
    if (device.name.is_host()) continue;
    fail("{} can be planned for but not run on: this build has no GPU support; use cpu",
         device.name.text());
  }
}

std::vector<std::unique_ptr<Device>> open_devices(const Placement& placement,
                                                  const cpu::Kernels& kernels) {
  check_devices_exist(placement);
  CpuShares shares(placement.sizing.threads);
  std::vector<std::unique_ptr<Device>> devices(placement.devices.size());
  for (size_t i = 0; i < devices.size(); ++i) {
    if (!placement.uses_device(static_cast<int>(i))) continue;
    const DeviceName& name = placement.devices[i].name;
    devices[i] =
        name.kind == DeviceKind::cpu ? shares.open(name, kernels) : make_reference_device();
  }
  return devices;
}

}  // namespace shardfit
