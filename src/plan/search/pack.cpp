// The fill strategy of last resort before the disk: bin packing, in which blocks need not be
// consecutive.

#include <algorithm>
#include <numeric>

#include "plan/search/packing.h"

namespace shardfit {
namespace {

/// Backtracking bin packing. Units of the same size are interchangeable, so they take devices in
/// order. A model has few distinct sizes, which keeps the search small.
class Packer {
 public:
  Packer(Packing& packing, const std::vector<int>& order)
      : packing_(packing), profile_(packing.profile()), order_(order) {
    units_.resize(profile_.units.size() - (profile_.tied ? 1 : 0));
    std::iota(units_.begin(), units_.end(), 0);
    std::erase_if(units_, [&](int unit) { return packing.is_pinned(unit); });
    std::stable_sort(units_.begin(), units_.end(), [&](int a, int b) {
      return std::pair(size(a), memory(a).activations) > std::pair(size(b), memory(b).activations);
    });
    left_of_same_size_.resize(units_.size(), 1);
    for (size_t i = units_.size() - 1; i-- > 0;) {
      if (size(units_[i]) == size(units_[i + 1]))
        left_of_same_size_[i] += left_of_same_size_[i + 1];
    }
  }

  bool place_from(size_t position, size_t first_device) {
    if (position == units_.size()) return true;
    if (--tries_left_ < 0 || !has_room(position)) return false;
    const int unit = units_[position];
    const bool next_is_identical =
        position + 1 < units_.size() && unit != 0 && memory(unit) == memory(units_[position + 1]);
    for (size_t order_index = first_device; order_index < order_.size(); ++order_index) {
      const UnitPlacement unit_placement{order_[order_index]};
      const ArenaLayout before = packing_.layout(unit_placement.device);
      const bool placed =
          packing_.place(unit, unit_placement) &&
          (unit != 0 || !profile_.tied || packing_.place(profile_.lm_head(), unit_placement));
      if (placed && place_from(position + 1, next_is_identical ? order_index : 0)) return true;
      packing_.restore(unit_placement.device, before);
    }
    return false;
  }

 private:
  const UnitMemory& memory(int unit) const { return profile_.units[unit]; }
  uint64_t size(int unit) const { return memory(unit).aligned_weights + memory(unit).state(); }

  // Whether the remaining units of this size would all fit if no other unit were placed.
  bool has_room(size_t position) const {
    uint64_t resources = 0;
    const uint64_t each = std::max<uint64_t>(size(units_[position]), 1);
    for (const int device : order_) resources += packing_.room(device) / each;
    return resources >= left_of_same_size_[position];
  }

  Packing& packing_;
  const MemoryProfile& profile_;
  const std::vector<int>& order_;
  std::vector<int> units_;
  std::vector<uint64_t> left_of_same_size_;
  int64_t tries_left_ = 20'000;
};

}  // namespace

std::optional<Packing> pack(Packing packing, const std::vector<int>& order) {
  if (!Packer(packing, order).place_from(0, 0)) return std::nullopt;
  return packing;
}

}  // namespace shardfit
