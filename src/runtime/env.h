// The environment that a model runs in: CPU kernels, run-time checks and fault injection.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <vector>

#include "device/cpu/kernels.h"
#include "distributed/communicator.h"
#include "plan/parallel/parallel_plan.h"

namespace shardfit {

struct RankContext {
  DeviceMesh mesh;
  std::vector<DeviceName> device_names;  ///< Indexed by rank.
  Transport& transport;
  Device& device;

  int rank() const { return transport.rank(); }
  Range group() const { return mesh.group_of(rank()); }
};

/// Wraps devices and communicators, so that the checks see injected faults as they would see real
/// ones. This base class injects nothing. Ranks call it from their own threads.
class FaultInjector {
 public:
  virtual ~FaultInjector() = default;

  virtual std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                              const DeviceName& /*name*/) {
    return device;
  }
  /// This is not called for a communicator whose data goes through a buffer on the host.
  virtual std::unique_ptr<Communicator> wrap_communicator(
      std::unique_ptr<Communicator> communicator, const RankContext& /*context*/) {
    return communicator;
  }

  std::atomic<int64_t> tokens = 0;  ///< Number of tokens generated or scored so far.
};

struct CheckConfig {
  bool enabled = false;  ///< Check devices and the copies between them, at load and afterwards.
  bool record_traces = false;  ///< Record block outputs for `Runner::take_trace`.
  /// Device pairs (from, to) whose copies go through a buffer on the host.
  std::set<std::pair<DeviceName, DeviceName>> staged_links;
};

/// Everything that loading a model needs besides its plan.
struct RuntimeEnv {
  const cpu::Kernels* kernels = nullptr;
  CheckConfig checks;
  std::shared_ptr<FaultInjector> fault_injector = std::make_shared<FaultInjector>();
};

}  // namespace shardfit
