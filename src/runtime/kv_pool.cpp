#include "runtime/kv_pool.h"

#include <algorithm>

#include "runtime/page_allocator.h"

namespace shardfit {

KvPool::KvPool(const RuntimeConfig& config, std::vector<WindowRing> rings, bool is_recurrent)
    : slots_(config.batch),
      rings_(std::move(rings)),
      is_recurrent_(is_recurrent),
      has_snapshot_{config.prompt_snapshots && !can_share(),
                    config.max_draft_tokens > 0 && is_recurrent},
      allocator_(std::make_unique<PageAllocator>(config.pages())) {
  for (Slot& slot : slots_) {
    slot.tokens.reserve(config.context);
    slot.pages.reserve(config.pages_per_sequence());
  }
  copies_.reserve(4 * config.batch);
}

KvPool::KvPool(KvPool&& other) noexcept = default;
KvPool::~KvPool() = default;

std::span<const int32_t> KvPool::pages(SlotId id) const {
  return std::span(slots_[id].pages).first(ceil_div(length(id), kPageTokens));
}

bool KvPool::reserve(SlotId id, int64_t length) {
  std::vector<int32_t>& pages = slots_[id].pages;
  const int64_t needed = ceil_div(length, kPageTokens);
  if (needed - std::ssize(pages) > allocator_->available()) return false;
  while (std::ssize(pages) < needed) pages.push_back(allocator_->allocate());
  return true;
}

void KvPool::append(SlotId id, TokenId token, bool reusable) {
  Slot& slot = slots_[id];
  if (reusable && slot.reusable == length(id)) ++slot.reusable;
  slot.tokens.push_back(token);
  slot.max_length = std::max(slot.max_length, length(id));
}

void KvPool::commit(SlotId id) {
  if (!can_share()) return;
  const std::vector<int32_t>& pages = slots_[id].pages;
  const int64_t full = slots_[id].reusable / kPageTokens;
  int64_t first = full;
  while (first > 0 && !allocator_->is_indexed(pages[first - 1])) --first;
  for (int64_t i = first; i < full; ++i) {
    allocator_->index(pages[i], i == 0 ? PageAllocator::kNoPage : pages[i - 1],
                      tokens(id).subspan(i * kPageTokens));
  }
}

bool KvPool::windows_hold(const Position& position) const {
  return std::ranges::all_of(rings_, [&](const WindowRing& ring) {
    return std::max<int64_t>(position.length - ring.window + 1, 0) >=
           position.max_length - ring.tokens;
  });
}

std::pair<KvPool::Position, std::optional<Snapshot>> KvPool::resume_point(const Slot& slot,
                                                                          int64_t length) const {
  if (length == 0) return {};
  const Position current{length, slot.max_length};
  if ((!is_recurrent_ || length == std::ssize(slot.tokens)) && windows_hold(current))
    return {current, std::nullopt};
  std::pair<Position, std::optional<Snapshot>> best;
  for (const Snapshot kind : {Snapshot::prompt, Snapshot::draft}) {
    Position saved = slot.snapshots[static_cast<size_t>(kind)];
    if (kind == Snapshot::draft) saved.max_length = slot.max_length;  // It leaves out the windows.
    if (saved.length > best.first.length && saved.length <= length && windows_hold(saved))
      best = {saved, kind};
  }
  return best;
}

void KvPool::rollback(SlotId id, int64_t length) {
  Slot& slot = slots_[id];
  const auto [position, snapshot] = resume_point(slot, std::min(length, std::ssize(slot.tokens)));
  if (snapshot) copies_.push_back({id, *snapshot, 1});
  length = position.length;
  slot.max_length = position.max_length;
  if (length % kPageTokens != 0 && allocator_->is_shared(slot.pages[length / kPageTokens]))
    length -= length % kPageTokens;
  // Later pages are released first, so they are evicted before the pages that lead to them.
  while (std::ssize(slot.pages) > ceil_div(length, kPageTokens)) {
    allocator_->release(slot.pages.back());
    slot.pages.pop_back();
  }
  if (length % kPageTokens != 0) allocator_->remove_from_index(slot.pages.back());
  slot.tokens.resize(length);
  slot.reusable = std::min(slot.reusable, length);
  for (Position& saved : slot.snapshots) {
    if (saved.length > length) saved = {};
  }
  if (length == 0) std::erase_if(copies_, [&](const auto& copy) { return copy.slot == id; });
}

int64_t KvPool::common_prefix(SlotId id, std::span<const TokenId> prompt) const {
  const std::span<const TokenId> cached = tokens(id).first(slots_[id].reusable);
  const int64_t common = std::ranges::mismatch(cached, prompt).in1 - cached.begin();
  return resume_point(slots_[id], common).first.length;
}

template <typename Visit>
void KvPool::for_each_indexed_page(std::span<const TokenId> prompt, const Visit& visit) const {
  int32_t page = PageAllocator::kNoPage;
  for (; std::ssize(prompt) >= kPageTokens; prompt = prompt.subspan(kPageTokens)) {
    page = allocator_->find(page, prompt);
    if (page == PageAllocator::kNoPage) return;
    visit(page);
  }
}

int64_t KvPool::indexed_prefix(std::span<const TokenId> prompt) const {
  int64_t length = 0;
  for_each_indexed_page(prompt, [&](int32_t /*page*/) { length += kPageTokens; });
  return length;
}

void KvPool::share_prefix(SlotId id, std::span<const TokenId> prompt) {
  free(id);
  Slot& slot = slots_[id];
  for_each_indexed_page(prompt, [&](int32_t page) {
    allocator_->retain(page);
    slot.pages.push_back(page);
  });
  slot.reusable = slot.max_length = std::ssize(slot.pages) * kPageTokens;
  slot.tokens.assign(prompt.begin(), prompt.begin() + slot.reusable);
}

void KvPool::save(SlotId id, Snapshot kind) {
  Position& saved = slots_[id].snapshots[static_cast<size_t>(kind)];
  if (!has(kind) || saved.length == length(id)) return;
  saved = {length(id), slots_[id].max_length};
  copies_.push_back({id, kind, 0});
}

void KvPool::take_copies(std::vector<SnapshotCopy>& copies) {
  copies = copies_;
  copies_.clear();
}

}  // namespace shardfit
