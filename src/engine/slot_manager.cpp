#include "engine/slot_manager.h"

#include <algorithm>
#include <utility>

namespace shardfit {

SlotManager::SlotManager(const Engine& engine)
    : engine_(engine), last_used_(engine.runner().runtime_config().batch) {}

bool SlotManager::is_taken(SlotId id) const {
  return std::ranges::any_of(requests_, [&](const auto& request) { return request->slot == id; });
}

std::span<const TokenId> SlotManager::reusable_part(const RunningRequest& request) const {
  const bool reuse =
      !engine_.runner().model().config.depends_on_length(std::ssize(request.tokens()));
  return request.tokens().first(reuse ? request.first_wanted() : 0);
}

// A request waits if another request is about to compute much of its prompt.
bool SlotManager::should_wait(const RunningRequest& request) const {
  const std::span<const TokenId> reusable = reusable_part(request);
  return kv_pool().can_share() && std::ranges::any_of(requests_, [&](const auto& other) {
           if (other->slot == RunningRequest::kNoSlot) return false;
           const int64_t common =
               std::ranges::mismatch(reusable, other->tokens()).in1 - reusable.begin();
           return common >= kv_pool().length(other->slot) + 2 * kPageTokens;
         });
}

// A slot whose cache mostly does not match this request may still serve its own conversation. So
// the request only shares whole pages with it, and takes the least recently used slot.
SlotId SlotManager::slot_with_prefix(const RunningRequest& request) const {
  KvPool& pool = kv_pool();
  const std::span<const TokenId> reusable = reusable_part(request);
  struct Match {
    SlotId slot = 0;
    int64_t length = -1;
  };
  Match own;
  Match oldest;
  for (SlotId id = 0; id < pool.count(); ++id) {
    if (is_taken(id)) continue;
    const Match match{id, pool.common_prefix(id, reusable)};
    if (oldest.length < 0 || last_used_[id] < last_used_[oldest.slot]) oldest = match;
    const bool is_continuation =
        2 * match.length >= pool.length(id) || (!pool.can_share() && match.length >= kPageTokens);
    if (is_continuation && match.length > own.length) own = match;
  }
  if (own.length < 0) own = {oldest.slot, pool.can_share() ? 0 : oldest.length};
  if (pool.indexed_prefix(reusable) > own.length) {
    pool.share_prefix(own.slot, reusable);
  } else {
    pool.rollback(own.slot, own.length);
  }
  return own.slot;
}

// Empties idle slots if it must, the least recently used first.
bool SlotManager::reserve(SlotId id, int64_t length) const {
  KvPool& pool = kv_pool();
  while (!pool.reserve(id, length)) {
    SlotId oldest = RunningRequest::kNoSlot;
    for (SlotId other = 0; other < pool.count(); ++other) {
      if (other == id || !pool.has_pages(other) || is_taken(other)) continue;
      if (oldest == RunningRequest::kNoSlot || last_used_[other] < last_used_[oldest])
        oldest = other;
    }
    if (oldest == RunningRequest::kNoSlot) return false;
    pool.free(oldest);
  }
  return true;
}

// A request starts only with a page to spare, so that it is not preempted at once.
bool SlotManager::start(RunningRequest& request) const {
  const SlotId id = slot_with_prefix(request);
  const int64_t context = engine_.runner().runtime_config().context;
  if (!reserve(id, std::min(std::ssize(request.tokens()) + kPageTokens, context))) return false;
  request.start(id, kv_pool().length(id));
  return true;
}

void SlotManager::preempt_newest() const {
  const auto newest = std::find_if(requests_.rbegin(), requests_.rend(), [](const auto& request) {
    return request->slot != RunningRequest::kNoSlot;
  });
  kv_pool().free(std::exchange((*newest)->slot, RunningRequest::kNoSlot));
}

void SlotManager::assign(Requests requests, std::vector<RunningRequest*>& ready) {
  requests_ = requests;
  ++steps_;
  ready.clear();
  // Once a request has to wait for pages, no later one may start. Otherwise it could wait forever.
  bool is_full = false;
  for (const auto& request : requests) {
    if (request->slot == RunningRequest::kNoSlot && !is_full && !should_wait(*request))
      is_full = !start(*request);
    while (request->slot != RunningRequest::kNoSlot &&
           !reserve(request->slot, std::ssize(request->tokens()))) {
      preempt_newest();
      is_full = true;
    }
    if (request->slot == RunningRequest::kNoSlot) continue;
    last_used_[request->slot] = steps_;
    ready.push_back(request.get());
  }
}

}  // namespace shardfit
