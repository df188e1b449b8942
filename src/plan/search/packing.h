// `Packing`, which assigns units to devices within their budgets, and the strategies that fill it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "plan/placement.h"

namespace shardfit {

/// A partial assignment of units to devices. It never exceeds a device's memory budget.
class Packing {
 public:
  Packing(const MemoryProfile& profile, const std::vector<DeviceBudget>& devices)
      : profile_(&profile), devices_(&devices), assignment_(profile.units.size()) {
    layouts_.reserve(devices.size());
    for (const DeviceBudget& device : devices) layouts_.emplace_back(device.name.kind);
  }

  /// Places the unit if it fits, and returns whether it did. `unit_placement` must use only one
  /// device.
  bool place(int unit, UnitPlacement unit_placement) {
    if (is_pinned(unit)) return true;
    ArenaLayout grown = layouts_[unit_placement.device];
    grown.add(*profile_, unit, unit_placement, unit_placement.device);
    if (grown.total() > (*devices_)[unit_placement.device].bytes) return false;
    layouts_[unit_placement.device] = grown;
    assignment_[unit] = unit_placement;
    return true;
  }

  /// Like `place`, but for an MoE block it also places the next unit, which holds the experts. It
  /// places both units or neither.
  bool place_block(int unit, UnitPlacement unit_placement) {
    const ArenaLayout before = layouts_[unit_placement.device];
    if (place(unit, unit_placement) &&
        (!profile_->is_experts(unit + 1) || place(unit + 1, unit_placement))) {
      return true;
    }
    restore(unit_placement.device, before);
    return false;
  }

  /// Places the unit on the first device with room, starting at `order[cursor]`, and leaves the
  /// cursor at that device. With `whole`, it uses `place_block`.
  bool place_next(int unit, bool streamed, const std::vector<int>& order, size_t& cursor,
                  bool whole = false) {
    for (; cursor < order.size(); ++cursor) {
      const UnitPlacement unit_placement{order[cursor], streamed};
      if (whole ? place_block(unit, unit_placement) : place(unit, unit_placement)) return true;
    }
    return false;
  }

  /// Pins the block at `unit` and all later blocks. `place` leaves a pinned block where it is.
  void pin_blocks_from(int unit) { first_pinned_ = unit; }
  bool is_pinned(int unit) const { return unit >= first_pinned_ && unit < profile_->lm_head() - 1; }

  const MemoryProfile& profile() const { return *profile_; }
  const std::vector<DeviceBudget>& devices() const { return *devices_; }
  const Assignment& assignment() const { return assignment_; }
  const ArenaLayout& layout(int device) const { return layouts_[device]; }
  /// Undoes the last `place` on a device. `before` is the earlier result of `layout`.
  void restore(int device, const ArenaLayout& before) { layouts_[device] = before; }
  uint64_t room(int device) const { return (*devices_)[device].bytes - layouts_[device].total(); }

 private:
  const MemoryProfile* profile_;
  const std::vector<DeviceBudget>* devices_;
  std::vector<ArenaLayout> layouts_;
  Assignment assignment_;
  int first_pinned_ = INT32_MAX;
};

/// The decisions that the caller makes for `fill`. If `embedding` or `lm_head` names no device,
/// `fill` places that unit like a block.
struct FillOptions {
  UnitPlacement embedding;
  /// Ignored if the LM head is tied, since it then stays with the embedding.
  UnitPlacement lm_head;
  /// The device that runs the disk-offloaded blocks, as an index into `fill`'s `order`. If this is
  /// unset, no block is offloaded to disk.
  std::optional<size_t> stream_device;
  /// `fill` leaves MoE experts for the caller to place if their unit index is at least this.
  int separate_experts_from = INT32_MAX;
  UnitPlacement per_layer_embedding;
};

// The functions below are placement strategies. `order` lists the devices that they may use.

/// Fills the devices in order with consecutive blocks. If they do not all fit, the last blocks are
/// offloaded to disk. It offloads as few as possible.
std::optional<Packing> fill(const Packing& empty, const std::vector<int>& order,
                            const FillOptions& options);

/// Fills the devices with whole blocks, working backward from the model's last block. It then pins
/// those blocks.
Packing with_last_blocks_on(Packing packing, const std::vector<int>& order);

/// Places an MoE model. The non-expert weights have priority on the first `fast` devices of
/// `order`. The experts fill the remaining memory, and the rest of them go to disk.
std::optional<Packing> fill_experts_last(const Packing& empty, const std::vector<int>& order,
                                         size_t fast, const FillOptions& options);

/// Spreads the blocks over the devices as evenly as the budgets allow. Each device's blocks are
/// consecutive.
std::optional<Packing> balance(Packing packing, const std::vector<int>& order);

/// Runs a bounded search for any assignment that avoids disk offload. A device's blocks need not be
/// consecutive.
std::optional<Packing> pack(Packing packing, const std::vector<int>& order);

/// A way to assign units to devices. It can be run again with other budgets.
using FillStrategy = std::function<std::optional<Packing>(const Packing& empty)>;

/// Runs the strategy. Units that it places on the host then prefill on `gpu`, which streams their
/// weights in. With `includes_decode`, they also decode there. If streaming needs more GPU memory,
/// fewer weights stay resident on the GPU.
std::optional<Assignment> stream_from_host(const FillStrategy& fill_strategy,
                                           const MemoryProfile& profile,
                                           const std::vector<DeviceBudget>& devices, int gpu,
                                           bool includes_decode);

}  // namespace shardfit
