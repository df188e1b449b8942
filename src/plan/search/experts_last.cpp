// The fill strategy for MoE models, which offloads experts before any dense weights.

#include <algorithm>

#include "plan/search/bisect.h"
#include "plan/search/packing.h"

namespace shardfit {
namespace {

/// The experts of the first layers stay with their blocks on the fast devices. Those of the next
/// layers go to the slow devices, and those of the last layers go to disk.
class ExpertsLast {
 public:
  ExpertsLast(const Packing& empty, const std::vector<int>& order, size_t fast,
              const FillOptions& options)
      : start_(empty),
        order_(order),
        fast_(order.begin(), order.begin() + static_cast<ptrdiff_t>(fast)),
        slow_(order.begin() + static_cast<ptrdiff_t>(fast), order.end()),
        options_(options) {
    for (int unit = 0; unit <= empty.profile().lm_head(); ++unit) {
      if (empty.profile().is_experts(unit) && !empty.is_pinned(unit)) layers_.push_back(unit);
    }
    for (const int device : order) {
      if (can_stream(device)) stream_devices_.push_back(device);
    }
  }

  std::optional<Packing> run() {
    if (layers_.empty()) return std::nullopt;
    // Place the last layer first, which reserves the memory that streaming any layer needs.
    if (options_.stream_device && !start_.place(layers_.back(), {stream_device(), true}))
      return std::nullopt;
    int fast_layers =
        bisect(placeable_count() + 1, 0, [&](int layers) { return fill_blocks(layers); });
    std::optional<Packing> packing = fill_blocks(fast_layers);
    if (!packing) return std::nullopt;
    const int resident = fill_slow(*packing, fast_layers, count());
    if (!options_.stream_device)
      return resident == count() ? packing : fill_tightly(fast_layers + 1);

    // The streaming devices send twice as many layers to disk as they must. The freed memory caches
    // half of the experts on disk. Routing is skewed, so this cache serves more tokens than the
    // resident layers did.
    const auto held = std::count_if(layers_.begin(), layers_.begin() + resident, [&](int unit) {
      return can_stream(packing->assignment()[unit].device);
    });
    int quota = std::max(0, static_cast<int>(held) - (count() - resident));
    if (can_stream(fast_.front())) {
      fast_layers = std::min(fast_layers, quota);
      quota -= fast_layers;
    }
    packing = fill_blocks(fast_layers);
    if (!packing || !stream(*packing, fill_slow(*packing, fast_layers, quota))) return std::nullopt;
    return packing;
  }

 private:
  int count() const { return static_cast<int>(layers_.size()); }
  int placeable_count() const { return count() - (options_.stream_device ? 1 : 0); }
  int stream_device() const { return order_[*options_.stream_device]; }
  DeviceKind kind(int device) const { return start_.devices()[device].name.kind; }
  bool can_stream(int device) const {
    return options_.stream_device && kind(device) == kind(stream_device());
  }

  std::optional<Packing> fill_blocks(int fast_layers) const {
    FillOptions options = options_;
    options.separate_experts_from = fast_layers < count() ? layers_[fast_layers] : INT32_MAX;
    if (fast_layers > 0) options.stream_device.reset();
    return fill(start_, fast_layers > 0 ? fast_ : order_, options);
  }

  // If no device has room for a whole layer's experts, move smaller units off the fast devices.
  std::optional<Packing> fill_tightly(int min_fast_layers) const {
    FillOptions options = options_;
    options.separate_experts_from = 0;
    Packing with_fast_layers = start_;
    size_t cursor = 0;
    for (int fast_layers = 1; fast_layers <= count(); ++fast_layers) {
      if (!with_fast_layers.place_next(layers_[fast_layers - 1], false, fast_, cursor)) break;
      Packing packing = with_fast_layers;
      if (fast_layers < min_fast_layers || fill_slow(packing, fast_layers, count()) < count())
        continue;
      if (auto found = fill(packing, order_, options)) return found;
    }
    return std::nullopt;
  }

  /// Places experts on the slow devices, with at most `quota` layers on the streaming devices.
  /// Returns the first layer that is left unplaced.
  int fill_slow(Packing& packing, int layer, int quota) const {
    for (const int device : slow_) {
      const int first = layer;
      const int end =
          can_stream(device) ? std::min(first + quota, placeable_count()) : placeable_count();
      while (layer < end && packing.place(layers_[layer], {device})) ++layer;
      if (can_stream(device)) quota -= layer - first;
    }
    return layer;
  }

  // Gives each streaming device consecutive layers, so that all layers get about the same cache.
  bool stream(Packing& packing, int layer) const {
    std::vector<uint64_t> shares(packing.devices().size());
    const auto cache_of_one_more = [&](int device) {
      return packing.room(device) / (shares[device] + (device == stream_device() ? 2 : 1));
    };
    for (int i = layer; i < placeable_count(); ++i) {
      ++shares[std::ranges::max(stream_devices_, {}, cache_of_one_more)];
    }
    for (const int device : stream_devices_) {
      for (uint64_t i = 0; i < shares[device]; ++i, ++layer) {
        if (!packing.place(layers_[layer], {device, true}) &&
            !packing.place(layers_[layer], {stream_device(), true})) {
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
  FillOptions options_;
  std::vector<int> layers_;
  std::vector<int> stream_devices_;
};

}  // namespace

std::optional<Packing> fill_experts_last(const Packing& empty, const std::vector<int>& order,
                                         size_t fast, const FillOptions& options) {
  if (options.embedding.streamed || options.lm_head.streamed ||
      options.per_layer_embedding.streamed) {  // Streaming these may have made enough room.
    auto found = ExpertsLast(empty, order, fast,
                             {.embedding = options.embedding,
                              .lm_head = options.lm_head,
                              .per_layer_embedding = options.per_layer_embedding})
                     .run();
    if (found) return found;
  }
  return ExpertsLast(empty, order, fast, options).run();
}

}  // namespace shardfit
