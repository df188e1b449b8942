#include "runtime/open_devices.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/topology.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/driver.h"
#include "device/cuda/self_test.h"
#include "device/reference/reference_device.h"

namespace shardfit {
namespace {

// The devices of a layer split take turns, so all that lie on one node have all of its cores.
class Pools {
 public:
  explicit Pools(int threads) : threads_(threads), cores_(numa_node_cores()) {}

  std::optional<int> node_of(const DeviceName& name) const {
    if (name.index < 0 || cores_.size() < 2) return std::nullopt;
    return name.index % static_cast<int>(cores_.size());
  }

  std::shared_ptr<ThreadPool> of(std::optional<int> node) {
    std::shared_ptr<ThreadPool>& pool = pools_[node];
    if (!pool) {
      pool =
          std::make_shared<ThreadPool>(node ? std::min(threads_, cores_[*node]) : threads_, [node] {
            if (node) bind_thread_to_node(*node);
          });
    }
    return pool;
  }

 private:
  int threads_;
  std::vector<int> cores_;
  std::map<std::optional<int>, std::shared_ptr<ThreadPool>> pools_;
};

cuda::KernelUse kernel_use(const Description& model, const Sizing& sizing) {
  cuda::KernelUse use{.weights = {}, .may_round = sizing.may_round};
  const auto add_once = [](auto& list, const auto& item) {
    if (std::ranges::count(list, item) == 0) list.push_back(item);
  };
  for (const Parameter& parameter : model.parameters) {
    add_once(use.weights,
             Matrix{.encoding = parameter.matrix.encoding, .scaling = parameter.matrix.scaling});
  }
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      const auto* round = std::get_if<step::Round>(&step.kind);
      if (round != nullptr) add_once(use.roundings, round->rounding);
    }
  }
  for (const KvState& state : model.states) {
    if (std::ranges::count(use.caches, state.head_dim, &KvLayout::head_dim) > 0) continue;
    use.caches.push_back(kv_layout(state, sizing));
  }
  return use;
}

}  // namespace

void check_devices_exist(const Placement& placement) {
  for (const DeviceBudget& device : placement.devices) {
    if (device.name.is_host() || device.bytes == 0) continue;
    const std::string absence = cuda::driver().absence(device.name.index);
    if (absence.empty()) continue;
    fail("there is no GPU {} to run on: {}", device.name.text(), absence);
  }
}

std::vector<std::unique_ptr<Device>> open_devices(const Description& model,
                                                  const Placement& placement,
                                                  const cpu::Kernels& kernels) {
  check_devices_exist(placement);
  Pools pools(placement.sizing.threads);
  const auto open = [&](const DeviceName& name) {
    if (name.kind == DeviceKind::reference) return make_reference_device();
    if (name.kind == DeviceKind::cpu) {
      return make_cpu_device(kernels, pools.of(pools.node_of(name)), pools.node_of(name));
    }
    const cuda::Gpu gpu{cuda::driver().runtime, name.index};
    cuda::check_kernels(gpu, kernel_use(model, placement.sizing));
    return make_cuda_device(gpu, pools.of(std::nullopt));
  };
  std::vector<std::unique_ptr<Device>> devices(placement.devices.size());
  for (int i = 0; i < std::ssize(devices); ++i) {
    if (placement.uses_device(i)) devices[i] = open(placement.devices[i].name);
  }
  return devices;
}

}  // namespace shardfit
