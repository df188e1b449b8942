#include "plan/peak_memory.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "plan/memory/staging.h"
#include "plan/search/search.h"

namespace shardfit {

PeakMemory::PeakMemory(std::span<const DeviceBudget> devices) {
  for (const DeviceBudget& device : devices) {
    if (pools_.empty() || !pools_.back().name.is_host()) {
      pools_.push_back(device);
    } else {
      pools_.back() = {DeviceName(), pools_.back().bytes + device.bytes, device.source};
    }
  }
  peaks_.resize(pools_.size());
}

size_t PeakMemory::pool_of(const DeviceName& device) const {
  if (device.is_host()) return pools_.size() - 1;
  return std::ranges::find(pools_, device, &DeviceBudget::name) - pools_.begin();
}

bool PeakMemory::fits() const {
  return std::ranges::equal(peaks_, pools_, std::less_equal(), {}, &DeviceBudget::bytes);
}

void PeakMemory::add(const Buffers& buffers) {
  std::vector<uint64_t> step(pools_.size());
  for (const auto& [device, bytes] : buffers) step[pool_of(device)] += bytes;
  for (size_t i = 0; i < step.size(); ++i) peaks_[i] = std::max(peaks_[i], step[i]);
}

void PeakMemory::add(const Graph& graph, const Placement& placement, Buffers buffers) {
  const std::vector<ArenaLayout> layouts =
      placement.arena_layouts(MemoryProfile(graph, placement.config));
  for (size_t i = 0; i < layouts.size(); ++i)
    buffers[placement.devices[i].name] += layouts[i].total();
  buffers[DeviceName()] += Staging(graph, placement.config.threads).total_bytes;
  add(buffers);
}

Placement PeakMemory::place(const Graph& subgraph, const RuntimeConfig& config,
                            std::span<const DeviceName> unit_devices, bool offload,
                            const Buffers& buffers) const {
  Placement placement{config};
  for (const DeviceName& name : std::set(unit_devices.begin(), unit_devices.end()))
    placement.devices.push_back({name});
  for (const DeviceName& name : unit_devices) {
    const auto device =
        std::ranges::find(placement.devices, name, &DeviceBudget::name) - placement.devices.begin();
    placement.units.push_back(
        {static_cast<int>(device), subgraph.units[placement.units.size()].is_embedding()});
  }
  if (placement.uses_gpu())
    placement.config.gpu_workspace = full_speed_gpu_workspace(subgraph, config);
  const auto counted = [&] {
    PeakMemory step(pools_);
    step.add(subgraph, placement, buffers);
    return step;
  };
  if (!offload || counted().fits()) return placement;

  for (UnitPlacement& unit : placement.units) unit.streamed = true;
  placement.config.piece_bytes = placement.uses_gpu() ? kGpuPieceBytes : kPieceBytesPerThread;
  // A subgraph has at most one unit of experts. Their cache takes what is left on that device.
  const PeakMemory least = counted();
  const MemoryProfile profile(subgraph, placement.config);
  const std::vector<ArenaLayout> layouts = placement.arena_layouts(profile);
  for (size_t i = 0; i < layouts.size(); ++i) {
    const uint64_t bytes = budget(placement.devices[i].name).bytes;
    placement.devices[i].bytes =
        layouts[i].total() + bytes - std::min(bytes, least.peak(placement.devices[i].name));
  }
  placement.size_expert_caches(profile);
  return placement;
}

Plan PeakMemory::report(uint64_t overhead_bytes) const {
  Plan plan;
  plan.host_overhead_bytes = overhead_bytes;
  std::vector<std::string> names;
  std::vector<std::string> budgets;
  for (size_t i = 0; i < pools_.size(); ++i) {
    const DeviceBudget& pool = pools_[i];
    if (!pool.name.is_host() && peaks_[i] == 0) continue;
    if (!pool.name.is_host()) plan.host_overhead_bytes += kHostBytesPerGpu;
    plan.devices.push_back({.name = pool.name.text(),
                            .budget_bytes = pool.bytes,
                            .budget_source = pool.source,
                            .scratch_bytes = peaks_[i],
                            .driver_reserve_bytes = pool.driver_reserve});
    plan.shortfall_bytes += peaks_[i] - std::min(peaks_[i], pool.bytes);
    names.push_back(pool.name.is_host() ? "cpu" : pool.name.text());
    budgets.push_back(fmt::format("{}={}", names.back(), std::max(peaks_[i], pool.bytes)));
  }
  plan.predicted_peak_rss_bytes = plan.host_overhead_bytes + peaks_.back();
  plan.fits = fits();
  if (!plan.fits) {
    plan.suggestions = {{{"--devices", join(names, ","), kGivenBudget, join(budgets, ",")},
                         "the least memory that it needs"}};
  }
  return plan;
}

}  // namespace shardfit
