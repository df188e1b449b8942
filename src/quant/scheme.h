// The weight quantization schemes, such as W4A16 and FP8_DYNAMIC, and the layout that each gives a
// weight.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "quant/matrix.h"

namespace shardfit {

/// The group size that asks for one scale for each row.
constexpr int64_t kWholeRow = -1;

/// A quantization scheme that needs no calibration data. Each is a preset of compressed-tensors.
struct Scheme {
  /// How the preset quantizes the inputs of a linear layer. Input scales are always dynamic.
  enum class Inputs { exact, int8_per_token, e4m3_per_token, e4m3_per_group };

  std::string_view name;
  Encoding encoding = Encoding::uint4;
  int64_t group = kWholeRow;
  Inputs inputs = Inputs::exact;
  /// By default, scales have the type of the original weights.
  std::optional<ScaleType> scale_type;
  bool zero_points = false;
  bool square_blocks = false;  ///< One scale covers `group` rows as well as `group` columns.
  /// Quantization multiplies by 1 / scale instead of dividing by the scale, as in transformers' own
  /// FP8 format.
  bool uses_reciprocal = false;

  /// Returns this scheme with its group size reduced to divide `columns`. Only integer schemes
  /// change, and only if the new size is at least 32. Call this for all of a model's layers before
  /// quantizing any, because some of transformers' loaders take one group size for the whole model.
  Scheme fitted_to(int64_t columns) const;
  /// Returns the layout of a weight after quantization. If an integer scheme's group size does not
  /// divide the row length, it shrinks to a power of two that does. Failing that, one group covers
  /// the whole row. The MX and NV formats have fixed group sizes, so a weight stays unquantized
  /// unless its row length is a multiple of the group size.
  Matrix matrix_for(const Matrix& original) const;
  /// Returns the group size for quantizing a layer's input. It shrinks as in `matrix_for`.
  int64_t input_group(int64_t columns) const;
};

/// Returns the preset with that name, ignoring case. A nonzero `group_size` overrides the preset's.
/// Error messages cite `flag` as the source of the name.
Scheme find_scheme(std::string_view name, int64_t group_size, std::string_view flag);

std::string scheme_names();

}  // namespace shardfit
