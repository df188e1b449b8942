#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace shardfit {

/// A checksum adds up 32-bit words, the last padded with zeros, each times this. Any order gives
/// the same sum, so threads can share the work. An odd weight shows any change to one word, and
/// different ones show words that have changed places.
constexpr uint32_t checksum_weight(uint64_t word_index) {
  return static_cast<uint32_t>(2 * word_index + 1) * 0x9e3779b1U;
}

/// Of the bytes from the word numbered `first` on.
inline uint64_t checksum(std::span<const std::byte> bytes, uint64_t first = 0) {
  uint64_t sum = 0;
  const auto add = [&](size_t index, size_t size) {
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + index * sizeof(word), size);
    sum += uint64_t{word} * checksum_weight(first + index);
  };
  const size_t whole = bytes.size() / sizeof(uint32_t);
  for (size_t index = 0; index < whole; ++index) add(index, sizeof(uint32_t));
  if (const size_t rest = bytes.size() % sizeof(uint32_t); rest > 0) add(whole, rest);
  return sum;
}

}  // namespace shardfit
