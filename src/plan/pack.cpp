// The fill strategy of last resort before the disk: bin packing, in which blocks need not be
// consecutive.

#include <algorithm>
#include <numeric>

#include "plan/packing.h"

namespace shardfit {
namespace {

/// Backtracking bin packing. Units of the same size are interchangeable, so they take devices in
/// order. A model has few distinct sizes, which keeps the search small.
class Packer {
 public:
  Packer(Packing& packing, const std::vector<int>& order)
      : packing_(packing), footprint_(packing.footprint()), order_(order) {
    units_.resize(footprint_.units.size() - (footprint_.tied ? 1 : 0));
    std::iota(units_.begin(), units_.end(), 0);
    std::erase_if(units_, [&](int unit) { return packing.is_pinned(unit); });
    std::stable_sort(units_.begin(), units_.end(), [&](int a, int b) {
      return std::pair(size(a), needs(a).activations) > std::pair(size(b), needs(b).activations);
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
    const bool next_is_alike =
        position + 1 < units_.size() && unit != 0 && needs(unit) == needs(units_[position + 1]);
    for (size_t turn = first_device; turn < order_.size(); ++turn) {
      const Home home{order_[turn]};
      const DeviceUse before = packing_.use(home.device);
      const bool placed = packing_.place(unit, home) && (unit != 0 || !footprint_.tied ||
                                                         packing_.place(footprint_.head(), home));
      if (placed && place_from(position + 1, next_is_alike ? turn : 0)) return true;
      packing_.restore(home.device, before);
    }
    return false;
  }

 private:
  const UnitNeeds& needs(int unit) const { return footprint_.units[unit]; }
  uint64_t size(int unit) const { return needs(unit).aligned_weights + needs(unit).state(); }

  // Whether the remaining units of this size would all fit if no other unit were placed.
  bool has_room(size_t position) const {
    uint64_t places = 0;
    const uint64_t each = std::max<uint64_t>(size(units_[position]), 1);
    for (const int device : order_) places += packing_.room(device) / each;
    return places >= left_of_same_size_[position];
  }

  Packing& packing_;
  const Footprint& footprint_;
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
