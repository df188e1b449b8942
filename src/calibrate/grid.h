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
class Grid {
 public:
  struct Cell {
    float step = 1;
    float zero = 0;
  };

  /// With `transposed_groups`, the rows of `matrix` are the input channels.
  Grid(const Matrix& matrix, const std::byte* packed, bool is_across);

  const Cell& cell(int64_t output, int64_t input) const {
    return cells_[of_outputs_[output] + of_inputs_[input]];
  }

  /// Returns the level nearest to `scaled`, which is a weight divided by its scale.
  float level(float steps, const Cell& cell) const {
    if (matrix_.encoding == Encoding::e4m3) return FakeQuantGrid().nearest_code(steps);
    float spacing = 1;
    if (matrix_.encoding == Encoding::e2m1) {
      steps = std::clamp(steps, -6.0F, 6.0F);
      spacing =
          std::max(std::bit_cast<float>(std::bit_cast<uint32_t>(steps) & 0x7f800000), 1.0F) / 2;
    } else {
      steps = std::clamp(steps, -half_range_ - cell.zero, half_range_ - 1 - cell.zero);
    }
    const float large = 0x1.8p23F * spacing;  // Adding this rounds to a multiple of `spacing`.
    return (steps + large) - large;
  }

  /// Overwrites the codes in `packed` with the codes of `levels` [outputs, inputs].
  void pack(std::span<const float> levels, std::byte* packed) const;

 private:
  uint32_t code(float level, const Cell& cell) const;

  Matrix matrix_;
  bool is_across_;
  float half_range_;
  std::vector<Cell> cells_;
  // A weight's index into `params_` is the sum of its output offset and its input offset.
  std::vector<int64_t> of_outputs_;
  std::vector<int64_t> of_inputs_;
};

}  // namespace shardfit
