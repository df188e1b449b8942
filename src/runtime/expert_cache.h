// The eviction policy for MoE experts that are streamed from disk or from the host.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfit {

/// Tracks which expert each cache slot of a device holds, and evicts the least frequently used. LRU
/// would not work: every forward call passes through all layers, so each expert would be evicted
/// just before it is needed again.
class ExpertCache {
 public:
  static constexpr int32_t kNone = -1;

  /// `experts` is the total over all layers, and expert numbers run through all layers.
  ExpertCache(int64_t experts, int64_t slots);

  void count_use(int64_t expert);
  int32_t slot_of(int64_t expert) const { return slots_[expert]; }
  /// Assigns a slot to the expert and returns it. Evicts `busy_slot` only if there is no other
  /// slot.
  int32_t admit(int64_t expert, int32_t busy_slot);

 private:
  std::vector<int32_t> slots_;
  std::vector<uint32_t> uses_;
  std::vector<int64_t> owners_;  // The expert in each slot.
  int64_t uses_since_halving_ = 0;
};

}  // namespace shardfit
