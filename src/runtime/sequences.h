#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numeric.h"

namespace shardfit {

using SequenceId = int;

/// A layer that keeps only the last `tokens` of each sequence, for attention over `window`.
struct WindowRing {
  int64_t window = 0;
  int64_t tokens = 0;
};

/// A fixed state keeps no earlier token, so a sequence can only go on from its end.
constexpr WindowRing kFixedState{1, 0};

/// Which tokens each sequence has in the cache, and in which pages. Pages are counted by reference,
/// so sequences can share a prefix. There are enough for every sequence to fill its context alone.
class Sequences {
 public:
  Sequences(int64_t count, int64_t context, std::vector<WindowRing> rings = {});

  int count() const { return static_cast<int>(sequences_.size()); }
  std::span<const TokenId> tokens(SequenceId id) const { return sequences_[id].tokens; }
  std::span<const int32_t> pages(SequenceId id) const { return sequences_[id].pages; }
  int64_t length(SequenceId id) const { return std::ssize(sequences_[id].tokens); }

  /// `reusable` is false where the token's cache entry depends on more than the tokens before it.
  void append(SequenceId id, TokenId token, bool reusable);
  /// How many of the first tokens of `prompt` the sequence has cached, fit for reuse.
  int64_t common_prefix(SequenceId id, std::span<const TokenId> prompt) const;

  /// Keeps at most `length` tokens: fewer if the cut falls inside a page that is shared, and none
  /// if a ring has lost the window before it.
  void truncate(SequenceId id, int64_t length);
  /// Rings belong to one sequence each.
  bool can_share() const { return rings_.empty(); }
  /// Makes `to` share the whole pages among the first `length` tokens of another sequence.
  void share_prefix(SequenceId from, SequenceId to, int64_t length);

 private:
  struct Sequence {
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;
    int64_t reusable = 0;
    int64_t longest = 0;  ///< Since it was last empty.
  };

  bool can_resume(const Sequence& sequence, int64_t length) const;
  int32_t take_page();

  std::vector<Sequence> sequences_;
  std::vector<WindowRing> rings_;
  // Freed pages are taken again before new ones, so that memory stays untouched until it is needed.
  std::vector<int32_t> references_;
  std::vector<int32_t> freed_;
};

}  // namespace shardfit
