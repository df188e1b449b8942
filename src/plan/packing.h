#pragma once

#include <optional>
#include <vector>

#include "plan/placement.h"

namespace shardfit {

/// An assignment under construction, which never exceeds a budget.
class Packing {
 public:
  Packing(const Footprint& footprint, const std::vector<DeviceBudget>& devices)
      : footprint_(&footprint), devices_(&devices), homes_(footprint.units.size()) {
    uses_.reserve(devices.size());
    for (const DeviceBudget& device : devices) uses_.emplace_back(device.name.kind);
  }

  /// Gives the unit this home, which is on one device, if it fits there.
  bool place(int unit, Home home) {
    if (is_pinned(unit)) return true;
    DeviceUse grown = uses_[home.device];
    grown.add(*footprint_, unit, home, home.device);
    if (grown.total() > (*devices_)[home.device].bytes) return false;
    uses_[home.device] = grown;
    homes_[unit] = home;
    return true;
  }

  /// As `place`, for the unit and any experts that follow it: both or neither.
  bool place_block(int unit, Home home) {
    const DeviceUse before = uses_[home.device];
    if (place(unit, home) && (!footprint_->is_experts(unit + 1) || place(unit + 1, home))) {
      return true;
    }
    restore(home.device, before);
    return false;
  }

  /// Places the unit, or with `whole` its block, on the first device from `order[cursor]` on that
  /// has room, and leaves the cursor there.
  bool place_next(int unit, bool streamed, const std::vector<int>& order, size_t& cursor,
                  bool whole = false) {
    for (; cursor < order.size(); ++cursor) {
      const Home home{order[cursor], streamed};
      if (whole ? place_block(unit, home) : place(unit, home)) return true;
    }
    return false;
  }

  /// The blocks from this unit on have their homes, and placing them again does nothing.
  void pin_blocks_from(int unit) { first_pinned_ = unit; }
  bool is_pinned(int unit) const { return unit >= first_pinned_ && unit < footprint_->head() - 1; }

  const Footprint& footprint() const { return *footprint_; }
  const std::vector<DeviceBudget>& devices() const { return *devices_; }
  const Assignment& homes() const { return homes_; }
  const DeviceUse& use(int device) const { return uses_[device]; }
  /// Takes back the last `place` on a device, given what `use` was before it.
  void restore(int device, const DeviceUse& before) { uses_[device] = before; }
  uint64_t room(int device) const { return (*devices_)[device].bytes - uses_[device].total(); }

 private:
  const Footprint* footprint_;
  const std::vector<DeviceBudget>* devices_;
  std::vector<DeviceUse> uses_;
  Assignment homes_;
  int first_pinned_ = INT32_MAX;
};

/// What `fill` takes as given. An end without a device goes where its neighbours leave room.
struct FillChoice {
  Home embedding;
  Home head;  ///< Ignored for tied weights, which stay together.
  /// Where streamed blocks run, as a place in the order. Without it, no block is streamed.
  std::optional<size_t> streamer;
  /// Experts from this unit on are left for the caller to place.
  int experts_apart_from = INT32_MAX;
  Home second_table;
};

// The strategies start from an empty packing. `order` lists the devices that they may use.

/// Fills the devices in turn with consecutive blocks, and streams as few of the last as it can.
std::optional<Packing> fill(const Packing& empty, const std::vector<int>& order,
                            const FillChoice& choice);

/// Gives the devices as many of the last blocks as they hold whole, and pins those.
Packing with_last_blocks_on(Packing packing, const std::vector<int>& order);

/// Gives the first `fast` devices all that every token uses before they get any experts, which
/// take what is left, and then the disk.
std::optional<Packing> fill_experts_last(const Packing& empty, const std::vector<int>& order,
                                         size_t fast, const FillChoice& choice);

/// Consecutive blocks, in shares as even as the budgets allow.
std::optional<Packing> balance(Packing packing, const std::vector<int>& order);

/// Any assignment without the disk, consecutive or not, by a bounded search.
std::optional<Packing> pack(Packing packing, const std::vector<int>& order);

}  // namespace shardfit
