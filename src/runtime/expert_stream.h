// Runs MoE layers whose experts are offloaded to disk or to the host.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/expert_cache.h"
#include "runtime/guard/checked_copier.h"
#include "runtime/read_ahead.h"
#include "runtime/weight_loader.h"

namespace shardfit {

/// Returns the byte offset of one of an expert's parameters within a cache slot.
uint64_t offset_in_slot(const Graph& model, const Node& moe_node, ParameterId id);

/// Returns whether each token's `top_k` experts exist and are distinct, as a working router
/// ensures.
bool is_valid_routing(std::span<const RoutedExpert> routed_experts, int64_t top_k, int64_t experts);

/// Fetches only the experts that tokens are routed to, and keeps them in the expert cache of the
/// device that runs them.
class ExpertStream {
 public:
  /// One layer's part of a forward call.
  struct LayerCall {
    int device;
    int unit;
    const Operand& routed_experts;
    Program& program;
    const Launch& launch;
    const ReadAhead& read_ahead;
  };

  /// All arguments except `placement` and `reporter` must outlive this object. The arenas may be
  /// filled in later.
  ExpertStream(const Graph& model, const Placement& placement, WeightFiles& files,
               std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas,
               CheckedCopier& copier, const Reporter& reporter);

  /// Runs the program once for all routed experts that are cached, then once for each other routed
  /// expert as it arrives.
  void run(const LayerCall& call);
  uint64_t disk_bytes() const { return disk_bytes_; }

 private:
  struct Layer {
    const Node* node = nullptr;
    int storage_device = 0;
    int64_t first_expert = 0;  ///< Index of its first expert among all streamed experts.
    int64_t experts = 0;
  };
  struct DeviceState {
    ExpertCache cache;
    std::vector<Event> slots_freed;
    // Asynchronous uploads read these two tables until the device is next synchronized.
    std::vector<int32_t> cached_slots;
    std::vector<int32_t> fetched_slots;
    bool overlaps_copies = false;  ///< Whether the device can copy while it computes.
  };

  void read_routing(const LayerCall& call, const Layer& layer, ExpertCache& cache);
  void run_cached(const LayerCall& call, const Layer& layer, DeviceState& state);
  void run_missing(const LayerCall& call, const Layer& layer, DeviceState& state);
  void prepare(const Layer& layer, int64_t expert);
  void fetch(const LayerCall& call, const Layer& layer, int64_t expert, int32_t slot);
  template <typename Visit>
  void for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const;

  const Graph& model_;
  const WeightFiles& files_;
  std::span<const std::unique_ptr<Device>> devices_;
  std::span<const Arena> arenas_;
  CheckedCopier& copier_;
  std::map<int, Layer> layers_;  // By placement unit.
  std::map<int, DeviceState> device_states_;
  std::vector<int32_t> no_slots_;
  std::optional<WeightLoader> loader_;
  std::vector<bool> prepared_;
  uint64_t disk_bytes_ = 0;

  // Scratch for the current layer call.
  std::vector<RoutedExpert> routed_experts_;
  std::vector<bool> is_routed_;
  std::vector<int32_t> missing_;
};

}  // namespace shardfit
