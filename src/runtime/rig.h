#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <vector>

#include "comm/link.h"
#include "device/cpu/kernels.h"
#include "plan/team.h"

namespace shardfit {

/// One rank's place among the others.
struct Post {
  RankGrid grid;
  std::vector<DeviceName> names;  ///< Of each rank's device.
  Transport& transport;
  Device& device;

  int rank() const { return transport.rank(); }
  Range group() const { return grid.group_of(rank()); }
};

/// Comes between the runtime and its hardware, so that faults can be staged beneath all that looks
/// for them. This one changes nothing. Ranks call it from their own threads.
class Interposer {
 public:
  virtual ~Interposer() = default;

  virtual std::unique_ptr<Device> wrap_device(std::unique_ptr<Device> device,
                                              const DeviceName& /*name*/) {
    return device;
  }
  /// Not for a link that is staged through the host.
  virtual std::unique_ptr<Link> wrap_link(std::unique_ptr<Link> link, const Post& /*post*/) {
    return link;
  }

  std::atomic<int64_t> tokens = 0;  ///< That the model has generated or scored.
};

/// How warily a model is run.
struct Precautions {
  bool checks = false;  ///< Devices and links are tested at load, and guarded from then on.
  bool traces = false;  ///< For `Runner::take_trace`.
  std::set<std::pair<DeviceName, DeviceName>> detours;  ///< Links to stage through the host.
};

/// What a model is loaded onto, apart from its plan.
struct Rig {
  const cpu::Kernels* kernels = nullptr;
  Precautions precautions;
  std::shared_ptr<Interposer> interposer = std::make_shared<Interposer>();
};

}  // namespace shardfit
