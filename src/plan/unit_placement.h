// Says where one placement unit is stored and where it runs.
#pragma once

#include <vector>

namespace shardfit {

/// A forward call with many tokens counts as prefill, and a call with few tokens as decode. A draft
/// runs on the devices of decode, but with substitute weights.
enum class Phase { decode, prefill, draft };

/// Each device is given as an index into `Placement::devices`.
struct UnitPlacement {
  static constexpr int kSame = -1;
  static constexpr int kOnDisk = -2;

  int device = -1;        ///< The device that runs decode and holds the unit's KV cache.
  bool streamed = false;  ///< Whether the weights are read from disk on each use.
  /// For CPU offload, the host device that holds the weights. They are copied to `device` on each
  /// use.
  int storage_device = kSame;
  /// The device that runs prefill, if that is not `device`. The unit's KV cache is copied there
  /// during prefill.
  int prefill_device = kSame;

  int stored_on() const {
    return streamed ? kOnDisk : storage_device == kSame ? device : storage_device;
  }
  int device_for(Phase phase) const {
    return phase == Phase::prefill && prefill_device != kSame ? prefill_device : device;
  }
  bool runs_on(int index) const { return index == device || index == prefill_device; }
  bool uses_device(int index) const { return runs_on(index) || index == storage_device; }
  bool operator==(const UnitPlacement&) const = default;
};

/// One `UnitPlacement` for each unit of the graph.
using Assignment = std::vector<UnitPlacement>;

}  // namespace shardfit
