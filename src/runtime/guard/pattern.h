// Deterministic test patterns for checking the links between devices.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

namespace shardfit {

constexpr uint64_t hash_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = (seed << 32 ^ index) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  return (bits ^ bits >> 27) * 0x94d049bb133111eb >> 32;
}

/// Returns one element of a test pattern: a normal float (never zero, infinite or NaN) whose bits
/// all vary with the index and the seed. Adding zeros to it is exact.
constexpr float pattern_at(uint64_t seed, uint64_t index) {
  constexpr uint32_t kExponent = 0x7f80'0000;
  const auto bits = static_cast<uint32_t>(hash_bits(seed, index));
  const bool is_normal = (bits & kExponent) != 0 && (bits & kExponent) != kExponent;
  return std::bit_cast<float>(is_normal ? bits : bits ^ 0x4000'0000);
}

inline void fill_pattern(uint64_t seed, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = pattern_at(seed, i);
}

inline bool is_pattern(uint64_t seed, std::span<const float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != pattern_at(seed, i)) return false;
  }
  return true;
}

}  // namespace shardfit
