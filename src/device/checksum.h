// The checksum that detects corrupted copies between devices. It is a weighted sum of 32-bit words,
// with the last word zero-padded. The order of summation does not matter, so threads can share the
// work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace shardfit {

/// Returns the multiplier of one word. The multiplier is odd, so any change to a single word
/// changes the sum. It differs for each word, so swapped words are detected too.
constexpr uint32_t checksum_weight(uint64_t word_index) {
  return static_cast<uint32_t>(2 * word_index + 1) * 0x9e3779b1U;
}

/// Returns the checksum of `bytes`, which start at word index `first` of the whole buffer.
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
