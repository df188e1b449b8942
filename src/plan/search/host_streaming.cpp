#include "plan/search/host_streaming.h"

namespace shardfit {
namespace {

// The embedding stays on the host, because it only looks up rows. If the GPU takes only prefill,
// the final norm and the LM head stay too, because they see just one token per sequence.
void move_host_work_to_gpu(Placement& placement, const MemoryProfile& profile,
                           HostStreaming streaming) {
  const int last = streaming.includes_decode ? profile.lm_head() : profile.lm_head() - 2;
  for (int unit = 1; unit <= last; ++unit) {
    UnitPlacement& unit_placement = placement.units[unit];
    if (!placement.devices[unit_placement.device].name.is_host()) continue;
    if (streaming.includes_decode) {
      unit_placement = {streaming.gpu, unit_placement.streamed,
                        unit_placement.streamed ? UnitPlacement::kSame : unit_placement.device};
    } else {
      unit_placement.prefill_device = streaming.gpu;
    }
  }
}

}  // namespace

std::optional<Assignment> stream_from_host(const FillStrategy& fill_strategy,
                                           const MemoryProfile& profile,
                                           const std::vector<DeviceBudget>& devices,
                                           HostStreaming streaming) {
  std::vector<DeviceBudget> lowered = devices;
  while (const std::optional<Packing> packing = fill_strategy(Packing(profile, lowered))) {
    Placement placement{profile.config, devices, packing->assignment()};
    const uint64_t own = placement.arena_layouts(profile)[streaming.gpu].total();
    move_host_work_to_gpu(placement, profile, streaming);
    const uint64_t needed = placement.arena_layouts(profile)[streaming.gpu].total();
    if (needed <= devices[streaming.gpu].bytes) return std::move(placement.units);
    const uint64_t excess = needed - devices[streaming.gpu].bytes;
    if (excess > own) break;
    lowered[streaming.gpu].bytes = own - excess;
  }
  return std::nullopt;
}

}  // namespace shardfit
