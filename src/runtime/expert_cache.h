// The eviction policy for MoE experts that are streamed from disk or from the host.
#pragma once

#include <cstdint>
#include <iterator>
#include <vector>

namespace shardfit {

/// Tracks which expert each cache slot of a device holds, and evicts the least frequently used. LRU
/// would not work: every forward call passes through all layers, so each expert would be evicted
/// just before it is needed again.
class ExpertCache {
 public:
  static constexpr int32_t kNone = -1;

  /// `experts` is the total over all layers. Experts are numbered consecutively across layers.
  ExpertCache(int64_t experts, int64_t slots)
      : slots_(experts, kNone), uses_(experts), owners_(slots, kNone) {}

  void count_use(int64_t expert) {
    ++uses_[expert];
    if (++uses_since_halving_ < kUsesPerHalving * std::ssize(uses_)) return;
    uses_since_halving_ = 0;
    for (uint32_t& uses : uses_) uses /= 2;
  }
  int32_t slot_of(int64_t expert) const { return slots_[expert]; }
  /// Assigns a slot to the expert and returns it. Evicts `busy_slot` only if there is no other
  /// slot.
  int32_t admit(int64_t expert, int32_t busy_slot) {
    int32_t victim = busy_slot;
    int64_t fewest_uses = INT64_MAX;
    for (int32_t slot = 0; slot < std::ssize(owners_) && fewest_uses >= 0; ++slot) {
      const int64_t uses = owners_[slot] == kNone ? -1 : int64_t{uses_[owners_[slot]]};
      if (slot == busy_slot || uses >= fewest_uses) continue;
      victim = slot;
      fewest_uses = uses;
    }
    if (owners_[victim] != kNone) slots_[owners_[victim]] = kNone;
    owners_[victim] = expert;
    return slots_[expert] = victim;
  }

 private:
  // All use counts are halved after this many uses per expert on average, so that the cache can
  // adapt to a new topic.
  static constexpr int64_t kUsesPerHalving = 32;

  std::vector<int32_t> slots_;
  std::vector<uint32_t> uses_;
  std::vector<int64_t> owners_;  // The expert in each slot.
  int64_t uses_since_halving_ = 0;
};

}  // namespace shardfit
