#include <algorithm>

#include "plan/packing.h"

namespace shardfit {
namespace {

// The even share of `bytes`, given that devices with less room than that take only what they can.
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

std::optional<Assignment> balance(Packing packing, const std::vector<int>& order) {
  const Footprint& footprint = packing.footprint();
  const int last = footprint.tied ? footprint.head() - 1 : footprint.head();
  const auto size = [&](int unit) {
    return footprint.units[unit].weights + footprint.units[unit].kv;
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
    for (; unit <= last && (load == 0 || load + size(unit) / 2 <= share); ++unit) {
      if (!packing.place(unit, home)) break;
      if (unit == 0 && footprint.tied && !packing.place(footprint.head(), home))
        return std::nullopt;
      load += size(unit);
    }
    remaining -= load;
  }
  return unit > last ? std::optional(packing.homes()) : std::nullopt;
}

}  // namespace shardfit
