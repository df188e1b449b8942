// Bookkeeping for the paged KV cache: which tokens and pages each slot holds.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numeric.h"

namespace shardfit {

/// Index of a KV cache slot. A slot holds one sequence.
using SequenceId = int;

/// The ring buffer of a sliding-window layer. It keeps the last `tokens` tokens of each sequence,
/// for attention over `window` tokens.
struct WindowRing {
  int64_t window = 0;
  int64_t tokens = 0;
};

/// Recurrent state cannot be rolled back, so a sequence can only continue from its end.
constexpr WindowRing kFixedState{1, 0};

/// Tracks the cached tokens and the page table of each slot. Pages are reference-counted, so slots
/// can share a prefix. There are enough pages for every slot to fill its context without sharing.
class Sequences {
 public:
  Sequences(int64_t count, int64_t context, std::vector<WindowRing> rings = {});

  int count() const { return static_cast<int>(sequences_.size()); }
  std::span<const TokenId> tokens(SequenceId id) const { return sequences_[id].tokens; }
  std::span<const int32_t> pages(SequenceId id) const { return sequences_[id].pages; }
  int64_t length(SequenceId id) const { return std::ssize(sequences_[id].tokens); }

  /// `reusable` is false if the token's cache entry depends on more than the tokens before it, as
  /// with RoPE scalings that depend on the sequence's length.
  void append(SequenceId id, TokenId token, bool reusable);
  /// Returns how many leading tokens of `prompt` the slot has cached and can reuse.
  int64_t common_prefix(SequenceId id, std::span<const TokenId> prompt) const;

  /// Keeps at most `length` tokens. A cut inside a shared page moves back to the start of that
  /// page. The slot is emptied if a ring no longer holds the window before the cut.
  void truncate(SequenceId id, int64_t length);
  /// Prefixes cannot be shared if any layer has a ring, because each ring belongs to one slot.
  bool can_share() const { return rings_.empty(); }
  /// Empties slot `to`, then shares with it the whole pages among the first `length` tokens of
  /// `from`.
  void share_prefix(SequenceId from, SequenceId to, int64_t length);

 private:
  struct Sequence {
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;
    int64_t reusable = 0;
    int64_t longest = 0;  ///< Greatest length since the slot was last empty.
  };

  bool can_resume(const Sequence& sequence, int64_t length) const;
  int32_t take_page();

  std::vector<Sequence> sequences_;
  std::vector<WindowRing> rings_;
  // Freed pages are reused before new ones, so memory stays untouched until it is needed.
  std::vector<int32_t> references_;
  std::vector<int32_t> freed_;
};

}  // namespace shardfit
