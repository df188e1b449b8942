// Integer helpers: rounding, half-open ranges and even partitions.
#pragma once

#include <cstdint>
#include <type_traits>

namespace shardfit {

using TokenId = int32_t;

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The half-open range [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(int64_t value) const { return value >= begin && value < end; }
  constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  constexpr Range scaled(int64_t by) const { return {begin * by, end * by}; }
  /// Returns the overlap with `other`, which may be empty.
  constexpr Range intersect(const Range& other) const {
    const int64_t first = begin > other.begin ? begin : other.begin;
    const int64_t last = end < other.end ? end : other.end;
    return {first, last > first ? last : first};
  }
  /// Returns the smallest enclosing range whose ends are multiples of `step`.
  constexpr Range aligned_outward(int64_t step) const {
    return {begin / step * step, round_up(end, step)};
  }
  bool operator==(const Range&) const = default;
};

/// Splits [0, total) evenly into `parts` ranges at multiples of `step`, and returns range `index`.
constexpr Range even_part(int64_t total, int64_t step, int64_t index, int64_t parts) {
  const auto edge = [&](int64_t part) {
    const int64_t cut = ceil_div(total, step) * part / parts * step;
    return cut < total ? cut : total;
  };
  return {edge(index), edge(index + 1)};
}

}  // namespace shardfit
