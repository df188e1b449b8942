// `Packing`, which assigns units to devices within their budgets, and the strategies that fill it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "plan/placement.h"

namespace shardfit {

/// An assignment under construction. It never exceeds a budget.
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

  /// Places the unit together with the experts that follow it, if any. Places both or neither.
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
  /// cursor at that device. With `whole`, it places the unit's whole block.
  bool place_next(int unit, bool streamed, const std::vector<int>& order, size_t& cursor,
                  bool whole = false) {
    for (; cursor < order.size(); ++cursor) {
      const UnitPlacement unit_placement{order[cursor], streamed};
      if (whole ? place_block(unit, unit_placement) : place(unit, unit_placement)) return true;
    }
    return false;
  }

  /// Marks the blocks from `unit` on as placed, so that placing them again does nothing.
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

/// The decisions that the caller makes for `fill`. An embedding or LM head without a device is
/// placed in order with the blocks.
struct FillOptions {
  UnitPlacement embedding;
  UnitPlacement lm_head;  ///< Ignored for tied weights, which stay with the embedding.
  /// The position in `order` of the device that runs blocks streamed from disk. If it is empty, no
  /// block is streamed.
  std::optional<size_t> stream_device;
  /// The caller places the experts from this unit on.
  int separate_experts_from = INT32_MAX;
  UnitPlacement per_layer_embedding;
};

// The strategies start from an empty packing. `order` lists the devices that they may use.

/// Fills the devices in order with consecutive blocks. It streams the last blocks from disk, as few
/// as possible.
std::optional<Packing> fill(const Packing& empty, const std::vector<int>& order,
                            const FillOptions& options);

/// Gives the devices as many of the last blocks as they can hold whole, and pins those blocks.
Packing with_last_blocks_on(Packing packing, const std::vector<int>& order);

/// For MoE models. The first `fast` devices get all the dense weights before they get any experts.
/// The experts fill the remaining memory, and then go to disk.
std::optional<Packing> fill_experts_last(const Packing& empty, const std::vector<int>& order,
                                         size_t fast, const FillOptions& options);

/// Gives each device consecutive blocks, in shares as even as the budgets allow.
std::optional<Packing> balance(Packing packing, const std::vector<int>& order);

/// Looks for any assignment that needs no disk, by a bounded search. A device's blocks need not be
/// consecutive.
std::optional<Packing> pack(Packing packing, const std::vector<int>& order);

/// A way to assign units to devices. It can be run again with other budgets.
using FillStrategy = std::function<std::optional<Packing>(const Packing& empty)>;

/// Runs the strategy, then moves the prefill of the host's units to `gpu`. With `includes_decode`,
/// their decode moves too. The GPU keeps fewer resident weights if it needs room for the streamed
/// ones.
std::optional<Assignment> stream_from_host(const FillStrategy& fill_strategy,
                                           const MemoryProfile& profile,
                                           const std::vector<DeviceBudget>& devices, int gpu,
                                           bool includes_decode);

}  // namespace shardfit
