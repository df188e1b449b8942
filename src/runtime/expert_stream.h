// Runs MoE layers whose experts are offloaded to disk or to the host.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/expert_cache.h"
#include "runtime/expert_predictor.h"
#include "runtime/weight_loader.h"

namespace shardfit {

/// Returns the byte offset of one of an expert's parameters within a cache slot.
uint64_t offset_in_slot(const Graph& model, const Node& moe_node, ParameterId id);

/// Returns whether each token's `top_k` experts exist and are distinct. A working router always
/// passes.
bool is_valid_routing(std::span<const RoutedExpert> routed_experts, int64_t top_k, int64_t experts);

/// Fetches only the experts that tokens are routed to, and keeps them in the expert cache of the
/// device that runs them.
class ExpertStream {
 public:
  /// One use of a layer's experts.
  struct LayerCall {
    int device;
    int unit;
    const ReadAhead& read_ahead;
  };
  /// A callback that queues the ops of one expert, whose weights are in `slot` of the cache.
  using UseExpert = std::function<void(int32_t expert, int32_t slot)>;

  /// `model`, `devices` and `weights` must outlive this object.
  ExpertStream(const Graph& model, const Placement& placement, const MemoryProfile& profile,
               DeviceSet& devices, WeightStore& weights, Reporter reporter);

  bool streams(int unit) const { return layers_.contains(unit); }
  /// Runs the program of an `op::MoeFfn` on the routed experts. The cached experts run together.
  /// Each missing expert then runs as it arrives. The reads of the next layer's likely experts
  /// follow those of this layer.
  void run(const LayerCall& call, const Operand& routed_experts, Program& program,
           const Launch& launch);
  /// Brings the experts into the cache one at a time, in the given order. A GPU can then compute
  /// while the next expert is copied. On a CPU, each expert is still in the hardware cache when it
  /// runs.
  void for_each(const LayerCall& call, std::span<const int32_t> experts, const UseExpert& use) {
    use_in_turn(call, experts, 0, use);
  }

 private:
  struct Layer {
    const Node* node = nullptr;
    int storage_device = 0;
    int64_t first_expert = 0;  ///< Index of its first expert among all streamed experts.
    int64_t experts = 0;
    /// Set if this layer and the streamed layer before it are both on disk.
    std::optional<ExpertPredictor> predictor;
  };
  /// The experts of each token of a call, without those of other ranks.
  struct Routing {
    int unit = -1;
    std::vector<int32_t> experts;
    std::vector<size_t> starts;  ///< Where each token's experts begin, and where the last end.

    int64_t tokens() const { return std::ssize(starts) - 1; }
    std::span<const int32_t> of(int64_t token) const {
      return std::span(experts).subspan(starts[token], starts[token + 1] - starts[token]);
    }
  };
  struct DeviceState {
    ExpertCache cache;
    std::vector<Event> slots_freed;
    // Asynchronous uploads read these two tables until the device is next synchronized.
    std::vector<int32_t> cached_slots;
    std::vector<int32_t> fetched_slots;
  };

  void read_routing(const LayerCall& call, const Operand& routed_experts, const Launch& launch);
  void learn_routing();
  size_t advise(const LayerCall& call, std::span<const int32_t> experts, size_t advised,
                size_t used);
  void advise(const LayerCall& call, const Layer& layer, int32_t expert);
  void prefetch_next_layer(const LayerCall& call);
  void use_in_turn(const LayerCall& call, std::span<const int32_t> experts, size_t advised,
                   const UseExpert& use);
  void prepare(const Layer& layer, int32_t expert);
  int32_t fetch(const LayerCall& call, int32_t expert, int32_t busy_slot);
  template <typename Visit>
  void for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const;

  const Graph& model_;
  DeviceSet& devices_;
  WeightStore& weights_;
  int threads_;
  Reporter reporter_;
  std::optional<WeightLoader> loader_;  // Validates or converts a disk expert at first use.
  std::map<int, Layer> layers_;         // By placement unit.
  std::map<int, DeviceState> device_states_;
  std::vector<int32_t> no_slots_;
  std::vector<bool> prepared_;

  // Scratch for the current layer call.
  std::vector<RoutedExpert> routed_experts_;
  std::vector<bool> is_routed_;
  std::vector<int32_t> missing_;
  Routing routing_;
  Routing previous_routing_;
  int prefetched_unit_ = -1;
  std::vector<int32_t> prefetched_;  // In the order of their reads.
};

}  // namespace shardfit
