#pragma once

#include <vector>

#include "plan/devices.h"
#include "plan/footprint.h"
#include "shardfit/plan.h"

namespace shardfit {

/// A plan in the terms of the description, as the search finds it and the runtime takes it.
struct Placement {
  Sizing sizing;
  std::vector<DeviceBudget> devices;
  Assignment homes;
  /// For each device, the bytes for experts that it streams. If empty, each has the least.
  std::vector<uint64_t> expert_caches;

  std::vector<DeviceUse> uses(const Footprint& footprint) const;
  /// Gives what each budget has left to the cache of experts.
  void size_expert_caches(const Footprint& footprint);
  bool uses_device(int device) const;
  bool uses_gpu() const;
  bool uses_disk() const;
  /// Whether prefill and decode run on different devices anywhere.
  bool has_two_routes() const;
  /// Whether it uses the disk, or the host beside a GPU.
  bool offloads() const;
};

KvEncoding kv_encoding(KvCache cache);

/// The host memory outside every budget that grows with the number of a model's tensors.
uint64_t tensor_bookkeeping_bytes(const Description& model, const Sizing& sizing);

/// Fills in what a placement determines. `program_bytes` is the host memory that the process takes
/// apart from the model.
void record_placement(const Description& model, const Placement& placement, uint64_t program_bytes,
                      Plan& plan);

/// The reverse, for a plan that may come from a user's file.
Placement placement_of(const Plan& plan, const Description& model);
Sizing sizing_of(const Plan& plan, const Spec& spec);
DeviceBudget budget_of(const DevicePlan& device);

}  // namespace shardfit
