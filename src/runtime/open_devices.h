// Opens the devices of a placement, and runs their load-time self-tests.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/faults.h"
#include "device/cuda/self_test.h"
#include "runtime/env.h"

namespace shardfit {

/// Returns the NUMA node of a device such as `cpu:1`, if the machine has several nodes.
std::optional<int> numa_node_of(const DeviceName& name);

/// Throws if the placement uses a GPU that this machine lacks.
void check_devices_exist(const Placement& placement);

/// Opens devices that never run at the same time. All devices on a NUMA node therefore share one
/// thread pool, which can use all of the node's cores.
class DeviceOpener {
 public:
  DeviceOpener(const RuntimeEnv& env, int threads) : env_(env), threads_(threads) {}

  std::unique_ptr<Device> open(const DeviceName& name);
  /// Compares the device's kernels with the reference device. A GPU tests only the kernels in
  /// `use`, and a CPU tests all of them.
  void test_kernels(const DeviceName& name, const cuda::KernelUse& use, FaultCollector& findings);
  void test_training(const DeviceName& name, const cuda::KernelUse& use, FaultCollector& findings);
  /// Returns the thread pool of a NUMA node. There is only one, because two pools would busy-wait
  /// on the same cores.
  std::shared_ptr<ThreadPool> pool_of(std::optional<int> node);

 private:
  const RuntimeEnv& env_;
  int threads_;
  std::map<std::optional<int>, std::shared_ptr<ThreadPool>> pools_;
};

/// Returns a device for each entry of the placement, or null for an unused entry. Every GPU has
/// passed `test_kernels`. With `CheckConfig::enabled`, every host device has passed it too.
std::vector<std::unique_ptr<Device>> open_devices(const Graph& model, const Placement& placement,
                                                  const RuntimeEnv& env);

}  // namespace shardfit
