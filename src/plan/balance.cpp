// The `balanced` fill strategy, which spreads consecutive blocks evenly over the devices.

#include <algorithm>

#include "plan/packing.h"

namespace shardfit {
namespace {

// Returns the even share of `bytes` per device. A device with less room takes only what it can.
uint64_t even_share(uint64_t bytes, std::vector<uint64_t> rooms) {
  std::ranges::sort(rooms);
  size_t sharers = rooms.size();
  for (const uint64_t room : rooms) {
    if (sharers == 1 || room >= bytes / sharers) break;
    bytes -= room;
    --sharers;
  }
  return bytes / sharers;
}

}  // namespace

std::optional<Packing> balance(Packing packing, const std::vector<int>& order) {
  const Footprint& footprint = packing.footprint();
  const int last = footprint.tied ? footprint.head() - 1 : footprint.head();
  // Experts count with their block.
  const auto size = [&](int unit) -> uint64_t {
    if (footprint.is_experts(unit)) return 0;
    const uint64_t experts = footprint.is_experts(unit + 1) ? footprint.units[unit + 1].weights : 0;
    return footprint.units[unit].weights + footprint.units[unit].state() + experts;
  };
  uint64_t remaining = 0;
  for (int unit = 0; unit <= last; ++unit) remaining += size(unit);

  int unit = 0;
  for (size_t turn = 0; turn < order.size(); ++turn) {
    std::vector<uint64_t> rooms;
    for (size_t later = turn; later < order.size(); ++later) {
      rooms.push_back(packing.room(order[later]));
    }
    const uint64_t share = even_share(remaining, rooms);
    const Home home{order[turn]};
    uint64_t load = 0;
    // A device takes the unit that straddles its share if most of that unit lies inside.
    for (; unit <= last && (load == 0 || load + size(unit) / 2 <= share);
         unit += footprint.is_experts(unit + 1) ? 2 : 1) {
      if (!packing.place_block(unit, home)) break;
      if (unit == 0 && footprint.tied && !packing.place(footprint.head(), home))
        return std::nullopt;
      load += size(unit);
    }
    remaining -= load;
  }
  return unit > last ? std::optional(std::move(packing)) : std::nullopt;
}

}  // namespace shardfit
