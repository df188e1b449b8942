// The fill strategy for MoE models, which offloads experts before any dense weights.

#include <algorithm>

#include "plan/packing.h"

namespace shardfit {
namespace {

/// The experts of the first layers stay with their blocks on the fast devices. Those of the next
/// layers go to the slow devices, and those of the last layers go to disk.
class ExpertsLast {
 public:
  ExpertsLast(const Packing& empty, const std::vector<int>& order, size_t fast,
              const FillChoice& choice)
      : start_(empty),
        order_(order),
        fast_(order.begin(), order.begin() + static_cast<ptrdiff_t>(fast)),
        slow_(order.begin() + static_cast<ptrdiff_t>(fast), order.end()),
        choice_(choice) {
    for (int unit = 0; unit <= empty.footprint().head(); ++unit) {
      if (empty.footprint().is_experts(unit) && !empty.is_pinned(unit)) layers_.push_back(unit);
    }
    for (const int device : order) {
      if (can_stream(device)) streamers_.push_back(device);
    }
  }

  std::optional<Packing> run() {
    if (layers_.empty()) return std::nullopt;
    // Place the last layer first, which reserves the memory that streaming any layer needs.
    if (choice_.streamer && !start_.place(layers_.back(), {streamer(), true})) return std::nullopt;
    int kept = most_kept();
    std::optional<Packing> packing = fill_blocks(kept);
    if (!packing) return std::nullopt;
    const int resident = fill_slow(*packing, kept, count());
    if (!choice_.streamer) return resident == count() ? packing : fill_tightly(kept + 1);

    // The streaming devices send twice as many layers to disk as they must. The freed memory caches
    // half of the experts on disk. Routing is skewed, so this cache serves more tokens than the
    // resident layers did.
    const auto held = std::count_if(layers_.begin(), layers_.begin() + resident, [&](int unit) {
      return can_stream(packing->homes()[unit].device);
    });
    int quota = std::max(0, static_cast<int>(held) - (count() - resident));
    if (can_stream(fast_.front())) {
      kept = std::min(kept, quota);
      quota -= kept;
    }
    packing = fill_blocks(kept);
    if (!packing || !stream(*packing, fill_slow(*packing, kept, quota))) return std::nullopt;
    return packing;
  }

 private:
  int count() const { return static_cast<int>(layers_.size()); }
  int in_reach() const { return count() - (choice_.streamer ? 1 : 0); }
  int streamer() const { return order_[*choice_.streamer]; }
  DeviceKind kind(int device) const { return start_.devices()[device].name.kind; }
  bool can_stream(int device) const { return choice_.streamer && kind(device) == kind(streamer()); }

  std::optional<Packing> fill_blocks(int kept) const {
    FillChoice choice = choice_;
    choice.experts_apart_from = kept < count() ? layers_[kept] : INT32_MAX;
    if (kept > 0) choice.streamer.reset();
    return fill(start_, kept > 0 ? fast_ : order_, choice);
  }

  // If no device has room for a whole layer's experts, move smaller units off the fast devices.
  std::optional<Packing> fill_tightly(int least_kept) const {
    FillChoice choice = choice_;
    choice.experts_apart_from = 0;
    Packing with_kept = start_;
    size_t cursor = 0;
    for (int kept = 1; kept <= count(); ++kept) {
      if (!with_kept.place_next(layers_[kept - 1], false, fast_, cursor)) break;
      Packing packing = with_kept;
      if (kept < least_kept || fill_slow(packing, kept, count()) < count()) continue;
      if (auto found = fill(packing, order_, choice)) return found;
    }
    return std::nullopt;
  }

  int most_kept() const {
    int kept = 0;
    for (int too_many = in_reach() + 1; too_many - kept > 1;) {
      const int middle = (kept + too_many) / 2;
      (fill_blocks(middle) ? kept : too_many) = middle;
    }
    return kept;
  }

  /// Places experts on the slow devices, with at most `quota` layers on the streaming devices.
  /// Returns the first layer that is left unplaced.
  int fill_slow(Packing& packing, int layer, int quota) const {
    for (const int device : slow_) {
      const int first = layer;
      const int end = can_stream(device) ? std::min(first + quota, in_reach()) : in_reach();
      while (layer < end && packing.place(layers_[layer], {device})) ++layer;
      if (can_stream(device)) quota -= layer - first;
    }
    return layer;
  }

  // Gives each streaming device consecutive layers, so that all layers get about the same cache.
  bool stream(Packing& packing, int layer) const {
    std::vector<uint64_t> shares(packing.devices().size());
    const auto cache_of_one_more = [&](int device) {
      return packing.room(device) / (shares[device] + (device == streamer() ? 2 : 1));
    };
    for (int i = layer; i < in_reach(); ++i) {
      ++shares[std::ranges::max(streamers_, {}, cache_of_one_more)];
    }
    for (const int device : streamers_) {
      for (uint64_t i = 0; i < shares[device]; ++i, ++layer) {
        if (!packing.place(layers_[layer], {device, true}) &&
            !packing.place(layers_[layer], {streamer(), true})) {
          return false;
        }
      }
    }
    return true;
  }

  Packing start_;
  const std::vector<int>& order_;
  std::vector<int> fast_;
  std::vector<int> slow_;
  FillChoice choice_;
  std::vector<int> layers_;
  std::vector<int> streamers_;
};

}  // namespace

std::optional<Packing> fill_experts_last(const Packing& empty, const std::vector<int>& order,
                                         size_t fast, const FillChoice& choice) {
  if (choice.embedding.streamed || choice.head.streamed ||
      choice.second_table.streamed) {  // Streaming these may have made enough room.
    auto found = ExpertsLast(empty, order, fast,
                             {.embedding = choice.embedding,
                              .head = choice.head,
                              .second_table = choice.second_table})
                     .run();
    if (found) return found;
  }
  return ExpertsLast(empty, order, fast, choice).run();
}

}  // namespace shardfit
