#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "encoding/matrix.h"
#include "encoding/rounding_grid.h"

namespace shardfit {

/// The values that each weight of a packed matrix can take: its levels times its step. Weights are
/// named by output and input, whichever way the matrix lies.
class Grid {
 public:
  struct Cell {
    float step = 1;
    float zero = 0;
  };

  /// With `is_across`, the rows of `matrix` are the inputs.
  Grid(const Matrix& matrix, const std::byte* packed, bool is_across);

  const Cell& cell(int64_t output, int64_t input) const {
    return cells_[of_outputs_[output] + of_inputs_[input]];
  }

  /// The level nearest to a value that is given in steps.
  float level(float steps, const Cell& cell) const {
    if (matrix_.encoding == Encoding::e4m3) return RoundingGrid().nearest_code(steps);
    float spacing = 1;
    if (matrix_.encoding == Encoding::e2m1) {
      steps = std::clamp(steps, -6.0F, 6.0F);
      spacing =
          std::max(std::bit_cast<float>(std::bit_cast<uint32_t>(steps) & 0x7f800000), 1.0F) / 2;
    } else {
      steps = std::clamp(steps, -half_range_ - cell.zero, half_range_ - 1 - cell.zero);
    }
    const float large = 0x1.8p23F * spacing;  // A sum this large has no bits left for less.
    return (steps + large) - large;
  }

  /// Replaces the codes with those of `levels`, which has a row for each output.
  void pack(std::span<const float> levels, std::byte* packed) const;

 private:
  uint32_t code(float level, const Cell& cell) const;

  Matrix matrix_;
  bool is_across_;
  float half_range_;
  std::vector<Cell> cells_;
  // The two parts of a cell's index.
  std::vector<int64_t> of_outputs_;
  std::vector<int64_t> of_inputs_;
};

}  // namespace shardfit
