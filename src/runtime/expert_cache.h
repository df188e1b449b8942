#pragma once

#include <cstdint>
#include <vector>

namespace shardfit {

/// Which experts a device's slots hold. It keeps those that tokens have chosen most of late. Every
/// call passes through all layers, so by recency each would leave just before it is wanted again.
class ExpertCache {
 public:
  static constexpr int32_t kNone = -1;

  /// Experts are numbered through all layers.
  ExpertCache(int64_t experts, int64_t slots);

  void count_use(int64_t expert);
  int32_t slot_of(int64_t expert) const { return slots_[expert]; }
  /// Gives the expert a slot, though not `busy` if there is another.
  int32_t admit(int64_t expert, int32_t busy);

 private:
  std::vector<int32_t> slots_;
  std::vector<uint32_t> uses_;
  std::vector<int64_t> owners_;  // Of each slot.
  int64_t uses_since_halving_ = 0;
};

}  // namespace shardfit
