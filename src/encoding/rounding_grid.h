// Fake quantization of activations. It calls no math library, so GPU kernels can use it too.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "encoding/operands.h"

namespace shardfit {

/// The values (code - zero) * scale that activations are rounded to. The arithmetic matches
/// compressed-tensors on 32-bit floats.
struct RoundingGrid {
  InputRounding::Codes codes = InputRounding::Codes::e4m3;
  float scale = 1;
  float zero = 0;

  /// Returns the grid for values between `min_value` and `max_value`.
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

  /// Rounds to nearest, ties to even.
  constexpr float nearest_code(float value) const {
    value = std::min(std::max(value, lowest()), highest());
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000);
    const float step = codes == InputRounding::Codes::int8 ? 1 : std::max(power, 0x1p-6F) / 8;
    // Adding a number this large rounds away everything below one step.
    const float large = 0x1.8p23F * step;
    return (value + large) - large;
  }

  /// Quantizes and dequantizes `value`. NaN and infinity both give NaN.
  constexpr float nearest(float value) const {
    return (nearest_code(value / scale + zero) - zero) * scale + value * 0;
  }
};

}  // namespace shardfit
