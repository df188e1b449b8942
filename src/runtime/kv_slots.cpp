#include "runtime/kv_slots.h"

#include <algorithm>

#include "quant/kv_layout.h"

namespace shardfit {

KvSlots::KvSlots(int64_t count, int64_t context, std::vector<WindowRing> rings)
    : slots_(count), rings_(std::move(rings)) {
  const int64_t pages = ceil_div(context, kPageTokens);
  for (Slot& slot : slots_) {
    slot.tokens.reserve(context);
    slot.pages.reserve(pages);
  }
  ref_counts_.reserve(count * pages);
  free_pages_.reserve(count * pages);
}

int32_t KvSlots::allocate_page() {
  if (free_pages_.empty()) {
    free_pages_.push_back(static_cast<int32_t>(ref_counts_.size()));
    ref_counts_.push_back(0);
  }
  const int32_t page = free_pages_.back();
  free_pages_.pop_back();
  ref_counts_[page] = 1;
  return page;
}

void KvSlots::append(SlotId id, TokenId token, bool reusable) {
  Slot& slot = slots_[id];
  if (length(id) % kPageTokens == 0) slot.pages.push_back(allocate_page());
  if (reusable && slot.reusable == length(id)) ++slot.reusable;
  slot.tokens.push_back(token);
  slot.max_length = std::max(slot.max_length, length(id));
}

bool KvSlots::can_resume(const Slot& slot, int64_t length) const {
  return std::ranges::all_of(rings_, [&](const WindowRing& ring) {
    return std::max<int64_t>(length - ring.window + 1, 0) >= slot.max_length - ring.tokens;
  });
}

int64_t KvSlots::common_prefix(SlotId id, std::span<const TokenId> prompt) const {
  const std::span<const TokenId> cached = tokens(id).first(slots_[id].reusable);
  const int64_t common = std::ranges::mismatch(cached, prompt).in1 - cached.begin();
  return can_resume(slots_[id], common) ? common : 0;
}

void KvSlots::truncate(SlotId id, int64_t length) {
  Slot& slot = slots_[id];
  length = std::min(length, std::ssize(slot.tokens));
  if (length == 0 || !can_resume(slot, length)) length = slot.max_length = 0;
  if (length % kPageTokens != 0 && ref_counts_[slot.pages[length / kPageTokens]] > 1) {
    length -= length % kPageTokens;
  }
  while (std::ssize(slot.pages) > ceil_div(length, kPageTokens)) {
    if (--ref_counts_[slot.pages.back()] == 0) free_pages_.push_back(slot.pages.back());
    slot.pages.pop_back();
  }
  slot.tokens.resize(length);
  slot.reusable = std::min(slot.reusable, length);
}

void KvSlots::share_prefix(SlotId from, SlotId to, int64_t length) {
  truncate(to, 0);
  if (!can_share()) return;
  const Slot& source = slots_[from];
  Slot& target = slots_[to];
  const int64_t pages = std::min(length, source.reusable) / kPageTokens;
  target.pages.assign(source.pages.begin(), source.pages.begin() + pages);
  target.tokens.assign(source.tokens.begin(), source.tokens.begin() + pages * kPageTokens);
  target.reusable = pages * kPageTokens;
  for (const int32_t page : target.pages) ++ref_counts_[page];
}

}  // namespace shardfit
