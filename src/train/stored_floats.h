#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoint/weight_reader.h"
#include "model/description.h"

namespace shardfit::train {

/// Reads a stored weight as floats, whatever its encoding. One that is not finite is an InputError.
class StoredFloats {
 public:
  /// Both must outlive it.
  StoredFloats(const StoredWeight& weight, std::span<const File> files);
  /// A parameter that is quantized while it is loaded gives its quantized values.
  StoredFloats(const Parameter& parameter, int64_t expert, std::span<const File> files);

  /// Valid until the next call.
  std::span<float> read(Range rows);

 private:
  std::span<const std::byte> read_stored(Range rows);
  void quantize_around(Range rows);

  const StoredWeight& weight_;
  WeightReader reader_;
  std::vector<std::byte> packed_;
  std::vector<float> values_;
  std::optional<Scheme> scheme_;
  float largest_ = 0;
  Range quantized_rows_;
  std::vector<std::byte> quantized_;
};

/// The most floats in a piece, unless one row has more.
constexpr int64_t kPieceFloats = int64_t{256} * 1024;
void for_each_piece(const Matrix& matrix, Range rows, const std::function<void(Range)>& visit);

/// Whether the zeros of a block's matrix come from pruning, as judged by rows from all over it.
bool is_pruned(const Parameter& parameter, std::span<const File> files);

}  // namespace shardfit::train
