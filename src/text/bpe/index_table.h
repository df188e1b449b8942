#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardfit::text::bpe {

constexpr int32_t kAbsent = -1;
/// How many slots to prefetch before using the first.
constexpr int32_t kLookupBatch = 32;

/// A hash table of indices into an array that holds the keys. It takes 8 bytes an entry and never
/// grows. `is_key` tells whether an index is that of the key in question.
class IndexTable {
 public:
  explicit IndexTable(size_t entries = 0) : slots_(2 * entries + 1) {}

  /// The key's index, or `kAbsent`.
  template <typename IsKey>
  int32_t find(uint64_t hash, IsKey is_key) const {
    return index_in(slots_[probe(hash, is_key)]);
  }

  /// Returns the index that the key had before, or `kAbsent`.
  template <typename IsKey>
  int32_t put(uint64_t hash, IsKey is_key, int32_t index) {
    uint32_t& slot = slots_[probe(hash, is_key)];
    const int32_t before = index_in(slot);
    slot = tag(hash) | (index + 1);
    return before;
  }

  /// Filling a table is mostly waiting for memory, unless the slots are asked for ahead.
  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[home(hash)]); }

  uint64_t bytes() const { return slots_.size() * sizeof(uint32_t); }

 private:
  // A slot holds the index plus one, under a few bits of the hash that spare most looks at keys.
  // The largest file has no room for 2^26 merges.
  static constexpr uint32_t kIndexMask = (1U << 26) - 1;
  static int32_t index_in(uint32_t slot) { return static_cast<int32_t>(slot & kIndexMask) - 1; }
  static uint32_t tag(uint64_t hash) { return hash & ~kIndexMask; }
  size_t home(uint64_t hash) const { return (hash >> 32) * slots_.size() >> 32; }

  template <typename IsKey>
  size_t probe(uint64_t hash, IsKey is_key) const {
    for (size_t at = home(hash);; at = at + 1 == slots_.size() ? 0 : at + 1) {
      const uint32_t slot = slots_[at];
      if (slot == 0 || (tag(slot) == tag(hash) && is_key(index_in(slot)))) return at;
    }
  }

  std::vector<uint32_t> slots_;
};

}  // namespace shardfit::text::bpe
