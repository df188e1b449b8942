#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "encoding/operands.h"

namespace shardfit {

/// The values (code - zero) * scale that activations are rounded to, in the arithmetic of
/// compressed-tensors on 32-bit floats. It calls no library, so that a GPU can run it too.
struct RoundingGrid {
  InputRounding::Codes codes = InputRounding::Codes::e4m3;
  float scale = 1;
  float zero = 0;

  /// For values with these extremes.
  static constexpr RoundingGrid spanning(const InputRounding& rounding, float least, float most) {
    RoundingGrid grid{rounding.codes};
    least = std::min(least, 0.0F);
    most = std::max(most, 0.0F);
    const float steps = grid.highest() - grid.lowest();
    grid.scale = rounding.symmetric ? std::max(-least, most) / (steps / 2) : (most - least) / steps;
    if (grid.scale == 0) grid.scale = std::numeric_limits<float>::epsilon();
    if (rounding.power_of_two) {
      grid.scale =
          std::bit_cast<float>((std::bit_cast<uint32_t>(grid.scale) + 0x7fffff) & 0x7f800000);
    }
    if (!rounding.symmetric) grid.zero = grid.nearest_code(grid.lowest() - least / grid.scale);
    return grid;
  }

  constexpr float lowest() const { return codes == InputRounding::Codes::int8 ? -128 : -448; }
  constexpr float highest() const { return codes == InputRounding::Codes::int8 ? 127 : 448; }

  /// Ties go to the even one.
  constexpr float nearest_code(float value) const {
    value = std::min(std::max(value, lowest()), highest());
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000);
    const float step = codes == InputRounding::Codes::int8 ? 1 : std::max(power, 0x1p-6F) / 8;
    // A sum this large has no bits left for less than a step.
    const float large = 0x1.8p23F * step;
    return (value + large) - large;
  }

  /// What is not finite becomes NaN.
  constexpr float nearest(float value) const {
    return (nearest_code(value / scale + zero) - zero) * scale + value * 0;
  }
};

}  // namespace shardfit
