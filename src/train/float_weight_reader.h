// Reads checkpoint weights as float32 on the host, whatever their encoding.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoint/formats/weight_reader.h"
#include "model/graph/graph.h"
#include "quant/quantize.h"

namespace shardfit::train {

/// Reads rows of one weight. Throws InputError if a value is not finite.
class FloatWeightReader {
 public:
  /// `weight` and `files` must outlive this.
  FloatWeightReader(const StoredWeight& weight, std::span<const File> files);
  /// If the parameter is quantized on load, `read` returns the values after quantization.
  FloatWeightReader(const Parameter& parameter, int64_t expert, std::span<const File> files);

  /// The result is valid until the next call.
  std::span<float> read(Range rows);

 private:
  FloatRows read_stored(Range rows);
  void quantize_around(Range rows);

  const StoredWeight& weight_;
  WeightReader reader_;
  std::vector<std::byte> packed_;
  std::vector<float> values_;
  std::optional<Scheme> scheme_;
  float absmax_ = 0;
  Range quantized_rows_;
  std::vector<std::byte> quantized_;
};

std::vector<float> read_floats(const StoredWeight& weight, std::span<const File> files, Range rows);

/// Maximum floats in a row block. A block always holds at least one row.
constexpr int64_t kRowBlockFloats = int64_t{256} * 1024;
void for_each_row_block(const Matrix& matrix, Range rows, const std::function<void(Range)>& visit);
/// Visits row ranges sampled evenly from a matrix. `weight` is the number of rows that each sampled
/// row represents.
void for_each_row_sample(const Matrix& matrix,
                         const std::function<void(Range, double weight)>& visit,
                         std::optional<int64_t> rows_per_range = std::nullopt);

/// Whether a transformer block's matrix is pruned, judged by the zeros in a sample of its rows.
bool is_pruned(const Parameter& parameter, std::span<const File> files);

}  // namespace shardfit::train
