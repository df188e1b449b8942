#pragma once

#include <map>
#include <vector>

#include "device/device.h"
#include "plan/placement.h"

namespace shardfit {

/// Hands out the parts of a region in turn, each on a cache line.
class Cutter {
 public:
  explicit Cutter(const Region& whole) : whole_(whole) {}

  Region take(uint64_t bytes);
  Region taken() const { return whole_.part(0, taken_); }
  void check_all_taken() const;

 private:
  Region whole_;
  uint64_t taken_ = 0;
};

/// One device's single allocation, cut into the sections that the plan counted.
struct Arena {
  Arena() = default;
  Arena(Device& device, int index, const Description& model, const Placement& placement,
        const Footprint& footprint);

  Region all;
  Region own_weights;  ///< Those that it decodes with. The ones that it only lends follow.
  std::map<ParameterId, Region> weights;
  std::vector<Region> slots;  ///< The ring that streamed weights pass through.
  Region expert_cache;
  uint64_t expert_slot_bytes = 0;
  CallRegions call;
  std::vector<Region> angles;  ///< For each rotary.
  Region expert_slots;         ///< The table of `op::Experts`.
  Region activations;
  Region borrowed_cache;         ///< Room for one layer's.
  std::map<int, Region> caches;  ///< By state.
  // In training, as `DeviceUse` and `InputBytes` have them.
  Region training_inputs;
  Region learned;
  Region kept;
  Region gathered;
};

}  // namespace shardfit
