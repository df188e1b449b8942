// Handles to device memory: a buffer, a byte range within it, and a weight stored there.
#pragma once

#include <cstdint>

#include "quant/matrix.h"

namespace shardfit {

/// An opaque handle to an allocation. Only the device that made it can interpret it.
enum class Buffer : uintptr_t {};

struct Region {
  Buffer buffer{};
  uint64_t offset = 0;
  uint64_t bytes = 0;

  Region part(uint64_t from, uint64_t length) const { return {buffer, offset + from, length}; }
  /// Returns a subrange, counted in 32-bit words.
  Region words(Range range) const { return part(4 * range.begin, 4 * range.size()); }
  Region words_from(int64_t first) const { return words({first, word_count()}); }
  constexpr int64_t word_count() const { return static_cast<int64_t>(bytes / 4); }
  bool overlaps(const Region& other) const {
    return buffer == other.buffer && offset < other.offset + other.bytes &&
           other.offset < offset + bytes;
  }
  bool operator==(const Region&) const = default;
};

struct Weight {
  Region region;
  Matrix matrix;
};

}  // namespace shardfit
