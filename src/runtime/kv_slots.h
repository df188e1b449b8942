// Bookkeeping for the paged KV cache: which tokens and pages each slot holds.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numeric.h"

namespace shardfit {

/// Index of a KV cache slot. A slot holds one sequence.
using SlotId = int;

/// The ring buffer of a sliding-window layer. It keeps the last `tokens` tokens of each sequence,
/// for attention over `window` tokens.
struct WindowRing {
  int64_t window = 0;
  int64_t tokens = 0;
};

/// Describes a recurrent layer as a ring buffer that keeps no tokens. Its state cannot be rolled
/// back, so a sequence can only continue from its end.
constexpr WindowRing kRecurrentState{1, 0};

/// Tracks the cached tokens and the page table of each slot. Pages are reference-counted, so slots
/// can share a prefix. There are enough pages for every slot to fill its context without sharing.
class KvSlots {
 public:
  KvSlots(int64_t count, int64_t context, std::vector<WindowRing> rings = {});

  int count() const { return static_cast<int>(slots_.size()); }
  std::span<const TokenId> tokens(SlotId id) const { return slots_[id].tokens; }
  std::span<const int32_t> pages(SlotId id) const { return slots_[id].pages; }
  int64_t length(SlotId id) const { return std::ssize(slots_[id].tokens); }

  /// `reusable` says whether prefix caching may reuse the token's KV entry. It is false if a RoPE
  /// scaling made the entry depend on the sequence's length.
  void append(SlotId id, TokenId token, bool reusable);
  /// Returns how many leading tokens of `prompt` the slot has cached and can reuse.
  int64_t common_prefix(SlotId id, std::span<const TokenId> prompt) const;

  /// Keeps at most `length` tokens. If `length` falls inside a shared page, that whole page is
  /// dropped. The slot is emptied if a ring buffer has overwritten tokens that the next token
  /// needs.
  void truncate(SlotId id, int64_t length);
  /// Prefixes cannot be shared if any layer has a ring, because each ring belongs to one slot.
  bool can_share() const { return rings_.empty(); }
  /// Empties slot `to`, and makes it share the first `length` tokens of slot `from`. `length` is
  /// rounded down to whole pages.
  void share_prefix(SlotId from, SlotId to, int64_t length);

 private:
  struct Slot {
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;
    int64_t reusable = 0;
    int64_t max_length = 0;  ///< Greatest length since the slot was last empty.
  };

  bool can_resume(const Slot& slot, int64_t length) const;
  int32_t allocate_page();

  std::vector<Slot> slots_;
  std::vector<WindowRing> rings_;
  // Freed pages are reused before new ones, so memory stays untouched until it is needed.
  std::vector<int32_t> ref_counts_;
  std::vector<int32_t> free_pages_;
};

}  // namespace shardfit
