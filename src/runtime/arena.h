// Divides a device's single allocation into the sections that the planner counted.
#pragma once

#include <map>
#include <vector>

#include "device/device.h"
#include "plan/placement.h"

namespace shardfit {

/// Allocates consecutive parts of a region. Each part is aligned to a cache line.
class Cutter {
 public:
  explicit Cutter(const Region& whole) : whole_(whole) {}

  Region take(uint64_t bytes);
  Region taken() const { return whole_.part(0, taken_); }
  /// Throws if bytes are left over, which means that the planner and the runtime disagree.
  void check_all_taken() const;

 private:
  Region whole_;
  uint64_t taken_ = 0;
};

/// The memory of one device. The section sizes come from the plan's `ArenaLayout`.
struct Arena {
  Arena() = default;
  Arena(Device& device, int index, const Graph& model, const Placement& placement,
        const MemoryProfile& footprint);

  Region all;
  /// The weights that this device decodes with. Weights that it only stores for another device
  /// follow them in memory.
  Region own_weights;
  std::map<ParameterId, Region> weights;
  std::vector<Region> slots;  ///< The ring buffer that streamed weights pass through.
  Region expert_cache;
  uint64_t expert_slot_bytes = 0;
  CallRegions call;
  std::vector<Region> angles;  ///< One region for each RoPE configuration.
  Region expert_slots;         ///< Maps each expert to its cache slot, for `op::MoeFfn`.
  Region activations;
  Region borrowed_cache;         ///< Room for one layer's KV cache, copied in for prefill.
  std::map<int, Region> caches;  ///< KV caches and recurrent states, by layer state index.
  // These sections are used only in training. `ArenaLayout` and `InputBytes` give their sizes.
  Region training_inputs;
  Region learned;
  Region kept;
  Region gathered;
};

}  // namespace shardfit
