// Plans the memory of a job whose steps run one after another, such as calibration.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "plan/placement.h"

namespace shardfit {

/// The bytes of a step's buffers on each device. They exclude the memory of any graph that the step
/// runs. `DeviceName()` is the host.
using Buffers = std::map<DeviceName, uint64_t>;

/// The most memory that any step takes on each GPU and on the host. Host devices such as "cpu:0"
/// and "cpu:1" count as one pool, because a step's buffers may use the budget of any of them.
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

  /// Returns a placement that runs the subgraph's units on `unit_devices`. The weights are resident
  /// if they fit beside `buffers`, or if `offload` is false. An embedding is always read a row at a
  /// time.
  Placement place(const Graph& subgraph, const RuntimeConfig& config,
                  std::span<const DeviceName> unit_devices, bool offload,
                  const Buffers& buffers) const;

  /// `overhead_bytes` is the host memory outside the budgets. The report adds `kHostBytesPerGpu` to
  /// it for each GPU in use.
  Plan report(uint64_t overhead_bytes) const;

 private:
  size_t pool_of(const DeviceName& device) const;

  std::vector<DeviceBudget> pools_;  // The GPUs, then the host.
  std::vector<uint64_t> peaks_;
};

}  // namespace shardfit
