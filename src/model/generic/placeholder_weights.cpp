#include "model/generic/placeholder_weights.h"

#include <optional>

namespace shardfit {
namespace {

// No size in bytes overflows while both dimensions are within this limit.
constexpr int64_t kMaxDimension = int64_t{1} << 28;

bool is_scaling(std::string_view leaf) {
  return contains_any(leaf, {"scale", "zero", "absmax", "bias", "mask"});
}

/// I8 and FP8 tensors keep their shape. U8 and I32 tensors are assumed to pack 4-bit codes.
std::optional<Matrix> matrix_of(const TensorInfo& tensor, int64_t hidden) {
  if (tensor.shape.size() < 2 || tensor.bytes == 0 || is_scaling(leaf_of(tensor.name))) {
    return std::nullopt;
  }
  const auto bytes = static_cast<int64_t>(tensor.bytes);
  Matrix matrix{.columns = tensor.shape.back()};
  if (const std::optional<Encoding> plain = encoding_of_dtype(tensor.dtype)) {
    matrix.encoding = *plain;
  } else if (tensor.dtype == "I8" || tensor.dtype.starts_with("F8")) {
    matrix.encoding = tensor.dtype == "I8" ? Encoding::int8 : Encoding::e4m3;
  } else if (tensor.dtype == "U8" || tensor.dtype == "I32") {
    matrix.encoding = Encoding::e2m1;
    matrix.columns = hidden % 2 == 0 && bytes % (hidden / 2) == 0 ? hidden : 2 * matrix.columns;
  } else {
    return std::nullopt;
  }
  matrix.rows = bytes / static_cast<int64_t>(matrix.row_bytes());
  if (matrix.rows > kMaxDimension || matrix.columns > kMaxDimension) return std::nullopt;
  return matrix;
}

}  // namespace

PlaceholderWeights::PlaceholderWeights(const std::vector<TensorInfo>& tensors,
                                       std::string_view model_type, int64_t hidden) {
  uint64_t left = 0;
  std::vector<std::pair<const TensorInfo*, Matrix>> candidates;
  for (const TensorInfo& tensor : tensors) {
    const std::optional<Matrix> matrix = matrix_of(tensor, hidden);
    if (matrix) candidates.emplace_back(&tensor, *matrix);
    if (!matrix) left += tensor.bytes;
  }
  for (auto& [tensor, matrix] : candidates) {
    left += tensor->bytes;
    // A quantized matrix must have a scale. The scale's bytes are taken from the remaining bytes,
    // and its type is chosen to leave an even number of those.
    if (is_quantized(matrix.encoding)) {
      matrix.scaling = {.type = left % 2 == 0 ? ScaleType::f16 : ScaleType::e8m0,
                        .block_rows = matrix.rows,
                        .group = matrix.columns};
    }
    if (matrix.bytes() > left) continue;
    left -= matrix.bytes();
    matrices.push_back({tensor->name, role_of(*tensor, model_type), matrix});
  }
  rest = {Encoding::f16, 1, static_cast<int64_t>(ceil_div(left, 2))};
}

}  // namespace shardfit
