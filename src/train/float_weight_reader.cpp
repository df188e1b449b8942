#include "train/float_weight_reader.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "health/replay.h"

namespace shardfit::train {

FloatWeightReader::FloatWeightReader(const StoredWeight& weight, std::span<const File> files)
    : weight_(weight), reader_(weight, files) {}

FloatWeightReader::FloatWeightReader(const Parameter& parameter, int64_t expert,
                                     std::span<const File> files)
    : FloatWeightReader(parameter.source(expert), files) {
  scheme_ = parameter.scheme;
  if (!scheme_ || !parameter.matrix.scaling.has_global_scale) return;
  for_each_row_block(weight_.matrix, {0, weight_.matrix.rows}, [&](Range rows) {
    absmax_ = std::max(absmax_, largest_magnitude(read_stored(rows)));
  });
}

FloatRows FloatWeightReader::read_stored(Range rows) {
  packed_.resize(weight_.matrix.slice(rows).bytes());
  reader_.read(rows, packed_.data());
  return {weight_.matrix.slice(rows), packed_.data(), weight_.name};
}

// Rows that share a scale are quantized together.
void FloatWeightReader::quantize_around(Range rows) {
  if (rows.begin >= quantized_rows_.begin && rows.end <= quantized_rows_.end) return;
  const int64_t block = scheme_.value().matrix_for(weight_.matrix).scaling.block_rows;
  quantized_rows_ = rows.aligned_outward(block).intersect({0, weight_.matrix.rows});
  const FloatRows plain = read_stored(quantized_rows_);
  quantized_.resize(scheme_.value().matrix_for(plain.matrix).bytes());
  ThreadPool single_thread(1);
  quantize(scheme_.value(), plain, quantized_.data(), single_thread, absmax_);
}

std::span<float> FloatWeightReader::read(Range rows) {
  const Range columns{0, weight_.matrix.columns};
  values_.resize(rows.size() * columns.size());
  if (scheme_) {
    quantize_around(rows);
    decode_tile(scheme_->matrix_for(weight_.matrix.slice(quantized_rows_)), quantized_.data(),
                rows.shifted(-quantized_rows_.begin), columns, values_.data());
  } else {
    read_stored(rows);
    decode_tile(weight_.matrix.slice(rows), packed_.data(), {0, rows.size()}, columns,
                values_.data());
  }
  if (!is_finite(values_))
    fail("tensor {} has a value that is NaN or infinite", quote(weight_.name));
  return values_;
}

std::vector<float> read_floats(const StoredWeight& weight, std::span<const File> files,
                               Range rows) {
  FloatWeightReader reader(weight, files);
  const std::span<const float> values = reader.read(rows);
  return {values.begin(), values.end()};
}

void for_each_row_block(const Matrix& matrix, Range rows, const std::function<void(Range)>& visit) {
  const int64_t block_rows = std::max<int64_t>(1, kRowBlockFloats / matrix.columns);
  for (int64_t first = rows.begin; first < rows.end; first += block_rows) {
    visit(Range{first, first + block_rows}.intersect(rows));
  }
}

void for_each_row_sample(const Matrix& matrix,
                         const std::function<void(Range, double weight)>& visit,
                         std::optional<int64_t> rows_per_range) {
  constexpr int64_t kRuns = 8;
  constexpr int64_t kRunFloats = 8192;
  const int64_t run_rows =
      rows_per_range.value_or(std::max<int64_t>(1, kRunFloats / matrix.columns));
  for (int64_t run = 0; run < kRuns; ++run) {
    const Range share = even_part(matrix.rows, 1, run, kRuns);
    if (share.empty()) continue;
    const Range rows = share.intersect({0, share.begin + run_rows});
    visit(rows, static_cast<double>(share.size()) / static_cast<double>(rows.size()));
  }
}

// Quantization also produces zeros, but fewer than it produces of the two levels next to zero.
bool is_pruned(const Parameter& parameter, std::span<const File> files) {
  constexpr int64_t kRowsPerSample = 8;
  constexpr int64_t kWeightsPerZero = 20;  // 5% zeros, the same threshold as in calibration.
  const StoredWeight& source = parameter.source();
  const auto is_embedding_axis = [](const Dimension& dimension) {
    return dimension.axis == Axis::vocabulary || dimension.axis == Axis::position;
  };
  if (parameter.dimensions.size() != 2 || parameter.is_lora() ||
      is_embedding_axis(parameter.dimensions.front())) {
    return false;
  }
  const Matrix& matrix = source.matrix;
  // An unquantized weight may have been dequantized, so it is checked with the smallest group size.
  // If it never was quantized, a group's smallest magnitude occurs once and is not counted.
  const bool is_plain = !is_quantized(matrix.encoding);
  const int64_t group = is_plain ? 16 : matrix.scaling.group;
  FloatWeightReader stored(source, files);
  int64_t seen = 0;
  int64_t zeros = 0;
  int64_t neighbours = 0;
  const auto count = [&](Range rows, double /*weight*/) {
    const std::span<float> values = stored.read(rows);
    for (float& value : values) value = value == 0 ? INFINITY : std::abs(value);
    for (size_t at = 0; at < values.size();) {
      const auto run =
          values.subspan(at, std::min<size_t>(group, matrix.columns - at % matrix.columns));
      const float least = *std::ranges::min_element(run);
      if (least < INFINITY) neighbours += std::ranges::count(run, least) - (is_plain ? 1 : 0);
      at += run.size();
    }
    seen += std::ssize(values);
    zeros += std::ranges::count(values, INFINITY);
  };
  for_each_row_sample(matrix, count, kRowsPerSample);
  return zeros * kWeightsPerZero > seen && zeros > neighbours;
}

}  // namespace shardfit::train
