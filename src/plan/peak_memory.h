// Plans the memory of a job whose steps run one after another, such as calibration.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "plan/placement.h"

namespace shardfit {

/// The bytes that a step holds on each device, apart from any graph. `DeviceName()` is the host.
using Buffers = std::map<DeviceName, uint64_t>;

/// The most memory that any step takes on each GPU and on the host. All shares of the host count as
/// one pool, because a step's buffers may use any of them.
class PeakMemory {
 public:
  /// At least one of the devices must be on the host.
  explicit PeakMemory(std::span<const DeviceBudget> devices);

  const DeviceBudget& budget(const DeviceName& device) const { return pools_[pool_of(device)]; }
  uint64_t peak(const DeviceName& device) const { return peaks_[pool_of(device)]; }
  bool fits() const;

  void add(const Buffers& buffers);
  /// Counts a step that also runs a graph.
  void add(const Graph& graph, const Placement& placement, Buffers buffers);

  /// Places a subgraph, whose units run on the given devices. Its weights are resident if they fit
  /// beside the buffers, or if `offload` is false. An embedding is always read a row at a time.
  Placement place(const Graph& subgraph, const RuntimeConfig& config,
                  std::span<const DeviceName> unit_devices, bool offload,
                  const Buffers& buffers) const;

  /// `overhead_bytes` is the host memory outside the budgets. This adds `kHostBytesPerGpu` for each
  /// GPU in use.
  Plan report(uint64_t overhead_bytes) const;

 private:
  size_t pool_of(const DeviceName& device) const;

  std::vector<DeviceBudget> pools_;  // The GPUs, then the host.
  std::vector<uint64_t> peaks_;
};

}  // namespace shardfit
