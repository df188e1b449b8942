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

/// Where one of an expert's parameters lies in a slot of the cache.
uint64_t offset_in_slot(const Description& model, const Step& experts, ParameterId id);

/// Whether each token's `chosen` experts exist and differ, as those of a sound router do.
bool are_possible(std::span<const Choice> choices, int64_t chosen, int64_t experts);

/// Runs experts that are stored elsewhere, on disk or on the host. Only those that tokens have
/// chosen are fetched, and the running device keeps them in its cache.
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

  /// All but `placement` and `reporter` must outlive this. The arenas may be filled in later.
  ExpertStream(const Description& model, const Placement& placement, WeightFiles& files,
               std::span<const std::unique_ptr<Device>> devices, std::span<const Arena> arenas,
               Courier& courier, const Reporter& reporter);

  /// Runs the program for the chosen experts that are cached, then for each other as it arrives.
  void run(const Turn& turn);
  uint64_t disk_bytes() const { return disk_bytes_; }

 private:
  struct Layer {
    const Step* step = nullptr;
    int store = 0;
    int64_t first = 0;  ///< The number of its first expert, among all that are streamed.
    int64_t experts = 0;
  };
  struct Runner {
    ExpertCache cache;
    std::vector<Event> slots_freed;
    // Uploads read these until the device has next been waited for.
    std::vector<int32_t> cached_slots;
    std::vector<int32_t> fetched_slots;
    bool overlaps = false;  ///< Its copies and its work.
  };

  void find_wanted(const Turn& turn, const Layer& layer, ExpertCache& cache);
  void run_cached(const Turn& turn, const Layer& layer, Runner& runner);
  void run_missing(const Turn& turn, const Layer& layer, Runner& runner);
  void prepare(const Layer& layer, int64_t expert);
  void fetch(const Turn& turn, const Layer& layer, int64_t expert, int32_t slot);
  template <typename Visit>
  void for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const;

  const Description& model_;
  const WeightFiles& files_;
  std::span<const std::unique_ptr<Device>> devices_;
  std::span<const Arena> arenas_;
  Courier& courier_;
  std::map<int, Layer> layers_;  // By unit.
  std::map<int, Runner> runners_;
  std::vector<int32_t> no_slots_;
  std::optional<Loader> loader_;
  std::vector<bool> prepared_;
  uint64_t disk_bytes_ = 0;

  // Of the turn in hand.
  std::vector<Choice> choices_;
  std::vector<bool> wanted_;
  std::vector<int32_t> missing_;
};

}  // namespace shardfit
