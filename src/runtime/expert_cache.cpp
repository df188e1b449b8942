#include "runtime/expert_cache.h"

#include <cstddef>
#include <iterator>

namespace shardfit {
namespace {

// All use counts are halved after this many uses per expert on average, so that the cache can adapt
// to a new topic.
constexpr int64_t kUsesPerHalving = 32;

}  // namespace

ExpertCache::ExpertCache(int64_t experts, int64_t slots)
    : slots_(experts, kNone), uses_(experts), owners_(slots, kNone) {}

void ExpertCache::count_use(int64_t expert) {
  ++uses_[expert];
  if (++uses_since_halving_ < kUsesPerHalving * std::ssize(uses_)) return;
  uses_since_halving_ = 0;
  for (uint32_t& uses : uses_) uses /= 2;
}

int32_t ExpertCache::admit(int64_t expert, int32_t busy_slot) {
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

}  // namespace shardfit
