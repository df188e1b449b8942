// Rounds single weights to the values that a quantized matrix can represent, and packs the codes.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "quant/fake_quant_grid.h"
#include "quant/matrix.h"

namespace shardfit {

/// The quantization grid of a matrix whose scales and zero points are already chosen. A weight can
/// take the values `level * scale`. Weights are indexed by output and input channel, whichever way
/// the matrix is stored.
class QuantGrid {
 public:
  struct QuantParams {
    float scale = 1;
    float zero_point = 0;
  };

  /// With `transposed_groups`, the rows of `matrix` are the input channels.
  QuantGrid(const Matrix& matrix, const std::byte* packed, bool transposed_groups);

  const QuantParams& params(int64_t output, int64_t input) const {
    return params_[output_offsets_[output] + input_offsets_[input]];
  }

  /// Returns the level nearest to `scaled`, which is a weight divided by its scale.
  float nearest_level(float scaled, const QuantParams& params) const {
    if (matrix_.encoding == Encoding::e4m3) return FakeQuantGrid().nearest_code(scaled);
    float spacing = 1;
    if (matrix_.encoding == Encoding::e2m1) {
      scaled = std::clamp(scaled, -6.0F, 6.0F);
      spacing =
          std::max(std::bit_cast<float>(std::bit_cast<uint32_t>(scaled) & 0x7f800000), 1.0F) / 2;
    } else {
      scaled =
          std::clamp(scaled, -half_range_ - params.zero_point, half_range_ - 1 - params.zero_point);
    }
    const float large = 0x1.8p23F * spacing;  // Adding this rounds to a multiple of `spacing`.
    return (scaled + large) - large;
  }

  /// Overwrites the codes in `packed` with the codes of `levels` [outputs, inputs].
  void pack(std::span<const float> levels, std::byte* packed) const;

 private:
  uint32_t code(float level, const QuantParams& params) const;

  Matrix matrix_;
  bool transposed_groups_;
  float half_range_;
  std::vector<QuantParams> params_;
  // A weight's index into `params_` is the sum of its output offset and its input offset.
  std::vector<int64_t> output_offsets_;
  std::vector<int64_t> input_offsets_;
};

}  // namespace shardfit
