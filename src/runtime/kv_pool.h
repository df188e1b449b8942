// Bookkeeping for the paged KV cache: which tokens, pages and snapshots each slot holds.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "plan/memory/memory_profile.h"

namespace shardfit {

class PageAllocator;

/// Index of a KV cache slot. A slot holds one sequence.
using SlotId = int;

/// The ring buffer of a sliding-window layer. It keeps the last `tokens` tokens of each sequence,
/// for attention over `window` tokens.
struct WindowRing {
  int64_t window = 0;
  int64_t tokens = 0;
};

/// A copy between a slot's ring buffers and one of its snapshots. It precedes a forward call.
struct SnapshotCopy {
  SlotId slot = 0;
  Snapshot snapshot = Snapshot::prompt;
  int32_t restores = 0;  ///< 0 saves the snapshot.
};

/// All slots draw their pages from one pool. Sliding-window and recurrent layers are not paged:
/// each slot has its own ring buffers for them, and can return to a snapshot of those.
class KvPool {
 public:
  explicit KvPool(const RuntimeConfig& config, std::vector<WindowRing> rings = {},
                  bool is_recurrent = false);
  KvPool(KvPool&& other) noexcept;
  ~KvPool();

  int count() const { return static_cast<int>(slots_.size()); }
  std::span<const TokenId> tokens(SlotId id) const { return slots_[id].tokens; }
  /// Returns the pages that hold the slot's tokens, without those that are only reserved.
  std::span<const int32_t> pages(SlotId id) const;
  int64_t length(SlotId id) const { return std::ssize(slots_[id].tokens); }
  bool has_pages(SlotId id) const { return !slots_[id].pages.empty(); }

  /// Gives the slot pages for `length` tokens. Returns false, and gives none, if too few are free.
  bool reserve(SlotId id, int64_t length);
  /// Needs a reserved page. `reusable` says whether prefix caching may reuse the token's KV entry.
  /// It is false if a RoPE scaling made the entry depend on the sequence's length.
  void append(SlotId id, TokenId token, bool reusable);
  /// Declares the slot's KV entries final, which lets other slots share its full pages.
  void commit(SlotId id);
  /// Keeps at most `length` tokens, and frees the later pages. It keeps fewer if `length` falls
  /// inside a shared page, or if the ring buffers can only return to an earlier snapshot.
  void rollback(SlotId id, int64_t length);
  /// Empties the slot. Its committed pages stay in the prefix index until their memory is needed.
  void free(SlotId id) { rollback(id, 0); }

  /// Returns how many leading tokens of `prompt` the slot has cached and can continue from.
  int64_t common_prefix(SlotId id, std::span<const TokenId> prompt) const;
  /// Prefixes cannot be shared if any layer has a ring buffer, because each belongs to one slot.
  bool can_share() const { return rings_.empty() && !is_recurrent_; }
  /// Returns how many leading tokens of `prompt` are in committed pages, of any slot or of none.
  int64_t indexed_prefix(std::span<const TokenId> prompt) const;
  /// Empties the slot, and gives it the pages that `indexed_prefix` counts.
  void share_prefix(SlotId id, std::span<const TokenId> prompt);

  bool is_recurrent() const { return is_recurrent_; }
  /// Returns whether the model needs that kind of snapshot, and the plan has memory for it.
  bool has(Snapshot kind) const { return has_snapshot_[static_cast<size_t>(kind)]; }
  /// Lets `rollback` return to the slot's current length. Does nothing unless `has(kind)`.
  void save(SlotId id, Snapshot kind);
  /// Moves the copies that the next forward call must make first into `copies`.
  void take_copies(std::vector<SnapshotCopy>& copies);

 private:
  /// A point from which a sequence can continue.
  struct Position {
    int64_t length = 0;
    int64_t max_length = 0;  ///< The ring buffers have been written up to this length.
  };
  struct Slot {
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;
    int64_t reusable = 0;
    int64_t max_length = 0;
    std::array<Position, 2> snapshots;  ///< By `Snapshot`. A length of 0 means none.
  };

  bool windows_hold(const Position& position) const;
  /// Returns the latest point up to `length`, and the snapshot that it needs, if any.
  std::pair<Position, std::optional<Snapshot>> resume_point(const Slot& slot, int64_t length) const;
  template <typename Visit>
  void for_each_indexed_page(std::span<const TokenId> prompt, const Visit& visit) const;

  std::vector<Slot> slots_;
  std::vector<WindowRing> rings_;
  bool is_recurrent_;
  std::array<bool, 2> has_snapshot_;
  std::vector<SnapshotCopy> copies_;
  std::unique_ptr<PageAllocator> allocator_;
};

}  // namespace shardfit
