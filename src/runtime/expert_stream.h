// Runs MoE layers whose experts are offloaded to disk or to the host.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/expert_cache.h"
#include "runtime/guard/courier.h"
#include "runtime/loader.h"
#include "runtime/read_ahead.h"

namespace shardfit {

/// Returns the byte offset of one of an expert's parameters within a cache slot.
uint64_t offset_in_slot(const Graph& model, const Node& experts, ParameterId id);

/// Returns whether each token's `top_k` experts exist and are distinct, as a working router
/// ensures.
bool are_possible(std::span<const RoutedExpert> choices, int64_t chosen, int64_t experts);

/// Fetches only the experts that tokens are routed to, and keeps them in the expert cache of the
/// device that runs them.
class ExpertStream {
 public:
  /// One layer's part of a forward call.
  struct Turn {
    int device;
    int unit;
    const Operand& choices;
    Program& program;
    const Launch& launch;
    const ReadAhead& read_ahead;
  };

  /// All arguments except `placement` and `reporter` must outlive this object. The arenas may be
  /// filled in later.
  ExpertStream(const Graph& model, const Placement& placement, WeightFiles& files,
               std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas,
               Courier& courier, const Reporter& reporter);

  /// Runs the program once for all routed experts that are cached, then once for each other routed
  /// expert as it arrives.
  void run(const Turn& turn);
  uint64_t disk_bytes() const { return disk_bytes_; }

 private:
  struct Layer {
    const Node* step = nullptr;
    int store = 0;
    int64_t first = 0;  ///< Index of its first expert among all streamed experts.
    int64_t experts = 0;
  };
  struct Runner {
    ExpertCache cache;
    std::vector<Event> slots_freed;
    // Asynchronous uploads read these two tables until the device is next synchronized.
    std::vector<int32_t> cached_slots;
    std::vector<int32_t> fetched_slots;
    bool overlaps = false;  ///< Whether the device can copy while it computes.
  };

  void find_wanted(const Turn& turn, const Layer& layer, ExpertCache& cache);
  void run_cached(const Turn& turn, const Layer& layer, Runner& runner);
  void run_missing(const Turn& turn, const Layer& layer, Runner& runner);
  void prepare(const Layer& layer, int64_t expert);
  void fetch(const Turn& turn, const Layer& layer, int64_t expert, int32_t slot);
  template <typename Visit>
  void for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const;

  const Graph& model_;
  const WeightFiles& files_;
  std::span<const std::unique_ptr<Device>> devices_;
  std::span<const Arena> arenas_;
  Courier& courier_;
  std::map<int, Layer> layers_;  // By placement unit.
  std::map<int, Runner> runners_;
  std::vector<int32_t> no_slots_;
  std::optional<Loader> loader_;
  std::vector<bool> prepared_;
  uint64_t disk_bytes_ = 0;

  // Scratch for the current layer call.
  std::vector<RoutedExpert> choices_;
  std::vector<bool> wanted_;
  std::vector<int32_t> missing_;
};

}  // namespace shardfit
