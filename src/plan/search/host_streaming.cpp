// CPU offload in which the weights stay in host memory but are streamed to a GPU, which computes
// with them.

#include "plan/search/packing.h"

namespace shardfit {

std::optional<Assignment> stream_from_host(const FillStrategy& fill_strategy,
                                           const MemoryProfile& profile,
                                           const std::vector<DeviceBudget>& devices, int gpu,
                                           bool includes_decode) {
  // The embedding stays on the host, because it only looks up rows. If the GPU takes only prefill,
  // the final norm and the LM head stay too, because they see just one token per sequence.
  const int last = includes_decode ? profile.lm_head() : profile.lm_head() - 2;
  std::vector<DeviceBudget> lowered = devices;
  while (const std::optional<Packing> packing = fill_strategy(Packing(profile, lowered))) {
    Placement placement{profile.config, devices, packing->assignment()};
    const uint64_t own = placement.arena_layouts(profile)[gpu].total();
    for (int index = 1; index <= last; ++index) {
      UnitPlacement& unit = placement.units[index];
      if (!devices[unit.device].name.is_host()) continue;
      if (includes_decode) {
        unit = {gpu, unit.streamed, unit.streamed ? UnitPlacement::kSame : unit.device};
      } else {
        unit.prefill_device = gpu;
      }
    }
    const uint64_t needed = placement.arena_layouts(profile)[gpu].total();
    if (needed <= devices[gpu].bytes) return std::move(placement.units);
    const uint64_t excess = needed - devices[gpu].bytes;
    if (excess > own) break;
    lowered[gpu].bytes = own - excess;
  }
  return std::nullopt;
}

}  // namespace shardfit
