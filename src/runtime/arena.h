// Divides a device's single allocation into the sections that the planner counted.
#pragma once

#include <map>
#include <vector>

#include "device/device.h"
#include "plan/placement.h"

namespace shardfit {

/// Allocates consecutive parts of a region. Each part is aligned to a cache line.
class BumpAllocator {
 public:
  explicit BumpAllocator(const Region& buffer) : buffer_(buffer) {}

  Region allocate(uint64_t bytes);
  Region used() const { return buffer_.part(0, used_); }
  /// Throws if bytes are left over, which means that the planner and the runtime disagree.
  void check_fully_used() const;

 private:
  Region buffer_;
  uint64_t used_ = 0;
};

/// The memory of one device. The section sizes come from the plan's `ArenaLayout`.
struct Arena {
  Arena() = default;
  Arena(Device& device, int index, const Graph& model, const Placement& placement,
        const MemoryProfile& profile);

  Region all;
  /// The resident weights that this device itself uses in decode. After them come the weights that
  /// it only stores for another device.
  Region own_weights;
  std::map<ParameterId, Region> weights;
  std::map<ParameterId, Region> substitutes;  ///< The 4-bit copies that draft tokens.
  std::vector<Region> stream_slots;  ///< The ring buffer that streamed weights pass through.
  Region expert_cache;
  uint64_t expert_slot_bytes = 0;
  CallRegions call;
  std::vector<Region> rope_angles;  ///< One region for each RoPE configuration.
  Region expert_slots;              ///< Maps each expert to its cache slot, for `op::MoeFfn`.
  Region activations;
  Region streamed_kv;            ///< Room for one layer's KV cache, copied in for prefill.
  std::map<int, Region> caches;  ///< Each layer's KV cache or recurrent state, by state index.
  /// The snapshots of those caches that are ring buffers. Each has the layout of its cache.
  std::map<std::pair<int, Snapshot>, Region> snapshots;
  // These sections are used only in training. `ArenaLayout` and `InputBytes` give their sizes.
  Region training_inputs;
  Region optimizer_state;
  std::map<int, Region> saved_activations;  ///< By placement unit.
  Region all_gathered;
};

}  // namespace shardfit
