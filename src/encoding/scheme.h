#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "encoding/matrix.h"

namespace shardfit {

/// The group size that asks for one scale for each row.
constexpr int64_t kWholeRow = -1;

/// A way to quantize that needs no calibration data: a preset of compressed-tensors.
struct Scheme {
  /// What the preset does to the inputs of a linear layer, always with scales found at run time.
  enum class Inputs { exact, int8_per_token, e4m3_per_token, e4m3_per_group };

  std::string_view name;
  Encoding encoding = Encoding::uint4;
  int64_t group = kWholeRow;
  Inputs inputs = Inputs::exact;
  std::optional<ScaleType> scale_type;  ///< If not the type of the weights themselves.
  bool zero_points = false;
  bool square_blocks = false;  ///< A scale serves `group` rows too.
  /// Codes are products with the scale's reciprocal, as in transformers' own FP8 format.
  bool multiplies = false;

  /// With an integer group that also divides rows of that many columns, if one of 32 or more does.
  /// A model's scheme is narrowed for each of its layers before any is quantized, since some of
  /// transformers' loaders take one group size for all.
  Scheme narrowed_for(int64_t columns) const;
  /// What a weight becomes. Integer groups that do not divide a row shrink to a power of two that
  /// does, or else span the row. The MX and NV formats have fixed groups: a weight that those do
  /// not divide stays as it is.
  Matrix matrix_for(const Matrix& plain) const;
  /// The inputs that share a scale in a layer of that many columns, by the same rule.
  int64_t input_group(int64_t columns) const;
};

/// The preset of that name, in any case. `group_size` replaces its own, unless it is 0. `flag` is
/// what errors call the name's source.
Scheme find_scheme(std::string_view name, int64_t group_size, std::string_view flag);

/// All names, for messages.
std::string scheme_names();

}  // namespace shardfit
