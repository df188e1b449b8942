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

/// One rank's position in the device mesh, with its transport and its device.
struct Post {
  DeviceMesh grid;
  std::vector<DeviceName> names;  ///< Indexed by rank.
  Transport& transport;
  Device& device;

  int rank() const { return transport.rank(); }
  Range group() const { return grid.group_of(rank()); }
};

/// Wraps devices and communicators, so that faults can be injected below all code that detects
/// them. This base class injects nothing. Ranks call it from their own threads.
class Interposer {
 public:
  virtual ~Interposer() = default;

  virtual std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                              const DeviceName& /*name*/) {
    return device;
  }
  /// Is not called for a communicator that is staged through the host.
  virtual std::unique_ptr<Communicator> wrap_link(std::unique_ptr<Communicator> link,
                                                  const Post& /*post*/) {
    return link;
  }

  std::atomic<int64_t> tokens = 0;  ///< Number of tokens generated or scored so far.
};

/// Which checks and workarounds a run uses.
struct Precautions {
  bool checks = false;  ///< Test devices and links at load, and keep verifying them afterwards.
  bool traces = false;  ///< Record block outputs for `Runner::take_trace`.
  /// Links (from, to) whose copies go through a buffer on the host.
  std::set<std::pair<DeviceName, DeviceName>> detours;
};

/// Everything that loading a model needs besides its plan.
struct Rig {
  const cpu::Kernels* kernels = nullptr;
  Precautions precautions;
  std::shared_ptr<Interposer> interposer = std::make_shared<Interposer>();
};

}  // namespace shardfit
