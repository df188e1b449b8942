// A compact hash table for looking up tokens and merges.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardfit::text::bpe {

constexpr int32_t kAbsent = -1;
/// Number of slots to prefetch before the first is used.
constexpr int32_t kLookupBatch = 32;

/// An open-addressing hash table of indices into an external array of keys. It takes 8 bytes per
/// entry and never grows. `is_key(index)` must return whether that index holds the wanted key.
class IndexTable {
 public:
  explicit IndexTable(size_t entries = 0) : slots_(2 * entries + 1) {}

  /// Returns the key's index, or `kAbsent`.
  template <typename IsKey>
  int32_t find(uint64_t hash, IsKey is_key) const {
    return index_in(slots_[probe(hash, is_key)]);
  }

  /// Inserts or replaces a key. Returns its previous index, or `kAbsent`.
  template <typename IsKey>
  int32_t put(uint64_t hash, IsKey is_key, int32_t index) {
    uint32_t& slot = slots_[probe(hash, is_key)];
    const int32_t before = index_in(slot);
    slot = tag(hash) | (index + 1);
    return before;
  }

  /// Without prefetching, cache misses dominate the time to fill a table.
  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[first_slot(hash)]); }

  uint64_t bytes() const { return slots_.size() * sizeof(uint32_t); }

 private:
  // The low 26 bits of a slot hold the index plus one. The high bits hold part of the hash, which
  // avoids most key comparisons. The file size limit keeps the number of merges below 2^26.
  static constexpr uint32_t kIndexMask = (1U << 26) - 1;
  static int32_t index_in(uint32_t slot) { return static_cast<int32_t>(slot & kIndexMask) - 1; }
  static uint32_t tag(uint64_t hash) { return hash & ~kIndexMask; }
  size_t first_slot(uint64_t hash) const { return (hash >> 32) * slots_.size() >> 32; }

  template <typename IsKey>
  size_t probe(uint64_t hash, IsKey is_key) const {
    for (size_t at = first_slot(hash);; at = at + 1 == slots_.size() ? 0 : at + 1) {
      const uint32_t slot = slots_[at];
      if (slot == 0 || (tag(slot) == tag(hash) && is_key(index_in(slot)))) return at;
    }
  }

  std::vector<uint32_t> slots_;
};

}  // namespace shardfit::text::bpe
