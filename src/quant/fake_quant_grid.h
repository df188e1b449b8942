// Fake quantization of activations. It calls no math library, so GPU kernels can use it too.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "quant/op_params.h"

namespace shardfit {

/// The values (code - zero) * scale that activations are rounded to. The arithmetic matches
/// compressed-tensors on 32-bit floats.
struct FakeQuantGrid {
  ActivationQuant::Codes codes = ActivationQuant::Codes::e4m3;
  float scale = 1;
  float zero = 0;

  /// Returns the grid for values between `min_value` and `max_value`.
  static constexpr FakeQuantGrid for_range(const ActivationQuant& quant, float min_value,
                                           float max_value) {
    FakeQuantGrid grid{quant.codes};
    min_value = std::min(min_value, 0.0F);
    max_value = std::max(max_value, 0.0F);
    const float steps = grid.highest() - grid.lowest();
    grid.scale = quant.symmetric ? std::max(-min_value, max_value) / (steps / 2)
                                 : (max_value - min_value) / steps;
    if (grid.scale == 0) grid.scale = std::numeric_limits<float>::epsilon();
    if (quant.power_of_two) {
      grid.scale =
          std::bit_cast<float>((std::bit_cast<uint32_t>(grid.scale) + 0x7fffff) & 0x7f800000);
    }
    if (!quant.symmetric) grid.zero = grid.nearest_code(grid.lowest() - min_value / grid.scale);
    return grid;
  }

  constexpr float lowest() const { return codes == ActivationQuant::Codes::int8 ? -128 : -448; }
  constexpr float highest() const { return codes == ActivationQuant::Codes::int8 ? 127 : 448; }

  /// Rounds to nearest, ties to even.
  constexpr float nearest_code(float value) const {
    value = std::min(std::max(value, lowest()), highest());
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000);
    const float step = codes == ActivationQuant::Codes::int8 ? 1 : std::max(power, 0x1p-6F) / 8;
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
