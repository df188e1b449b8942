// Where one rank stores and runs each unit, and the conversion to and from the public `Plan`.
#pragma once

#include <vector>

#include "plan/devices.h"
#include "plan/memory/memory_profile.h"
#include "shardfit/plan.h"

namespace shardfit {

/// The most memory that direct I/O uses for reads ahead.
constexpr uint64_t kMaxDirectReadBytes = 32 * kMiB;

/// A plan in terms of the graph's units. The search produces it and the runtime loads it.
struct Placement {
  RuntimeConfig config;
  std::vector<DeviceBudget> devices;
  Assignment units;
  /// Bytes of each device's cache for streamed experts. If empty, every cache has its minimum size.
  std::vector<uint64_t> expert_caches;

  std::vector<ArenaLayout> arena_layouts(const MemoryProfile& profile) const;
  /// Gives the unused part of each device's budget to its expert cache.
  void size_expert_caches(const MemoryProfile& profile);
  bool uses_device(int device) const;
  bool uses_gpu() const;
  bool uses_disk() const;
  /// Whether any unit runs prefill and decode on different devices.
  bool has_separate_prefill() const;
  /// Whether any weights are offloaded. Weights on disk always count. Weights in host memory count
  /// only if a GPU has a budget.
  bool offloads() const;
  /// Returns the bytes of the weights that stay on disk.
  uint64_t offloaded_bytes(const MemoryProfile& profile) const;
  /// Returns the host memory for direct I/O. It is 0 if the budgets or the offloaded weights are
  /// too small for direct I/O to be worth that memory.
  uint64_t direct_read_bytes(const MemoryProfile& profile) const;
};

KvEncoding kv_encoding(KvCache cache);

/// Returns the host memory for the metadata of the model's tensors and nodes. It is not part of any
/// budget.
uint64_t tensor_bookkeeping_bytes(const Graph& model, const RuntimeConfig& config);

/// Fills in the fields of `plan` that follow from the placement. `program_bytes` is the host memory
/// that the process uses in addition to the model's.
void record_placement(const Graph& model, const Placement& placement, uint64_t program_bytes,
                      Plan& plan);

/// The inverse of `record_placement`. It validates `plan`, which may come from a user's file.
Placement placement_of(const Plan& plan, const Graph& model);
/// Fills in the fields of `plan` that all ranks have in common.
void record_runtime_config(const RuntimeConfig& config, Plan& plan);
RuntimeConfig runtime_config_of(const Plan& plan, const ModelConfig& model_config);
DeviceBudget budget_of(const DevicePlan& device);

/// Lists the placements by module name. No listed module contains another. A block has one entry,
/// or one entry per child module if its experts are placed separately.
std::vector<ModulePlacement> module_placements(const Graph& model, const Assignment& assignment,
                                               const std::vector<DeviceBudget>& devices);

/// The inverse of `module_placements`. It validates `entries`, which may come from a user's file.
Assignment read_assignment(const Graph& model, const std::vector<ModulePlacement>& entries,
                           const std::vector<DeviceBudget>& devices);

}  // namespace shardfit
