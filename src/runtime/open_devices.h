#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/faults.h"
#include "device/cuda/self_test.h"
#include "runtime/rig.h"

namespace shardfit {

/// The NUMA node of a share of the host, where there are several.
std::optional<int> node_of(const DeviceName& name);
/// Keeps this thread there.
void bind_thread_to(const DeviceName& device);

/// Refuses a placement on devices that this machine lacks.
void check_devices_exist(const Placement& placement);

/// For devices that take turns, so that all on one node have all of its cores.
class DeviceOpener {
 public:
  DeviceOpener(const Rig& rig, int threads) : rig_(rig), threads_(threads) {}

  std::unique_ptr<Device> open(const DeviceName& name);
  /// Compares its kernels with `reference`: on a GPU those in `use`, and on the host all.
  void test_kernels(const DeviceName& name, const cuda::KernelUse& use, Findings& findings);
  void test_training(const DeviceName& name, const cuda::KernelUse& use, Findings& findings);
  /// The threads of the devices on a node. Other threads beside them would spin on their cores.
  std::shared_ptr<ThreadPool> pool_of(std::optional<int> node);

 private:
  const Rig& rig_;
  int threads_;
  std::map<std::optional<int>, std::shared_ptr<ThreadPool>> pools_;
};

/// A device for each of the placement's; null where it is given nothing. Each has just passed
/// `test_kernels`, or without `Precautions::checks` each GPU has.
std::vector<std::unique_ptr<Device>> open_devices(const Description& model,
                                                  const Placement& placement, const Rig& rig);

}  // namespace shardfit
