// The `balanced` fill strategy, which spreads consecutive blocks evenly over the devices.

#include <algorithm>

#include "plan/search/packing.h"

namespace shardfit {
namespace {

// Returns the even share of `bytes` per device. A device with less room takes only what it can.
uint64_t even_share(uint64_t bytes, std::vector<uint64_t> rooms) {
  std::ranges::sort(rooms);
  size_t devices_left = rooms.size();
  for (const uint64_t room : rooms) {
    if (devices_left == 1 || room >= bytes / devices_left) break;
    bytes -= room;
    --devices_left;
  }
  return bytes / devices_left;
}

}  // namespace

std::optional<Packing> balance(Packing packing, const std::vector<int>& order) {
  const MemoryProfile& profile = packing.profile();
  const int last = profile.tied ? profile.lm_head() - 1 : profile.lm_head();
  // Experts count with their block.
  const auto size = [&](int unit) -> uint64_t {
    if (profile.is_experts(unit)) return 0;
    const uint64_t experts = profile.is_experts(unit + 1) ? profile.units[unit + 1].weights : 0;
    return profile.units[unit].weights + profile.units[unit].state() + experts;
  };
  uint64_t remaining = 0;
  for (int unit = 0; unit <= last; ++unit) remaining += size(unit);

  int unit = 0;
  for (size_t position = 0; position < order.size(); ++position) {
    std::vector<uint64_t> rooms;
    for (size_t later = position; later < order.size(); ++later) {
      rooms.push_back(packing.room(order[later]));
    }
    const uint64_t share = even_share(remaining, rooms);
    const UnitPlacement unit_placement{order[position]};
    uint64_t load = 0;
    // A device takes the unit that straddles its share if most of that unit lies inside.
    for (; unit <= last && (load == 0 || load + size(unit) / 2 <= share);
         unit += profile.is_experts(unit + 1) ? 2 : 1) {
      if (!packing.place_block(unit, unit_placement)) break;
      if (unit == 0 && profile.tied && !packing.place(profile.lm_head(), unit_placement))
        return std::nullopt;
      load += size(unit);
    }
    remaining -= load;
  }
  return unit > last ? std::optional(std::move(packing)) : std::nullopt;
}

}  // namespace shardfit
