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
};

/// Part `index` of `parts` even parts of [0, total), cut at multiples of `step`.
constexpr Range even_part(int64_t total, int64_t step, int64_t index, int64_t parts) {
  const auto edge = [&](int64_t part) {
    const int64_t cut = ceil_div(total, step) * part / parts * step;
    return cut < total ? cut : total;
  };
  return {edge(index), edge(index + 1)};
}

}  // namespace shardfit
