// Reads weights from any supported checkpoint format into shardfit's own `Matrix` layout.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/file.h"
#include "checkpoint/formats/stored_weight.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Reads rows of a stored weight into the planes (codes, scales and so on) of its `Matrix`. Throws
/// InputError for NaN codes, non-finite scales and values that contradict the config. The error
/// names the tensor. Any number of threads may read at once.
class WeightReader {
 public:
  /// `shards` comes from `Checkpoint::fetch`. `shards` and `weight` must outlive the reader. If
  /// `columns` is given, it must come from `readable_columns`, and only those columns are read.
  WeightReader(const StoredWeight& weight, std::span<const File> shards,
               const Reporter& reporter = {}, std::optional<Range> columns = std::nullopt);

  /// Extends `columns` to the nearest boundaries of both packed words and quantization groups.
  static Range readable_columns(const Matrix& matrix, Range columns);

  /// Fills `packed` with the planes of `weight.matrix.slice(rows).slice_columns(columns)`.
  void read(Range rows, std::byte* packed) const;
  /// Validates rows of a directly readable weight, and reads only the planes that can be invalid.
  /// `scratch` must be as large as `packed` is for `read`.
  void check(Range rows, std::byte* scratch) const;

  /// Returns an upper bound on the memory of the reader and of one `read`, excluding `packed`.
  static uint64_t working_bytes(const StoredWeight& weight);

 private:
  [[noreturn]] void reject(const TensorInfo& tensor, std::string_view problem) const;
  void read_bytes(const TensorInfo& tensor, uint64_t from, std::span<std::byte> to) const;
  /// Reads a range of 32-bit words from a stored row, and appends one word of padding.
  void read_words(Plane plane, int64_t row, Range words, std::vector<uint32_t>& to) const;

  /// Converts rows of a sliced weight to rows of the stored tensors. The functions below take
  /// stored rows.
  Range stored_rows(Range rows) const { return rows.shifted(weight_.rows_before); }

  void read_g_idx();
  void check_zero_points(const Reporter& reporter) const;

  void read_plane(Plane plane, Range rows, std::byte* to) const;
  void read_as_stored(Plane plane, Range rows, std::byte* to) const;
  /// `lines` are rows of the stored tensor, which become columns of the result.
  template <typename Item>
  void transpose_items(Plane plane, Range lines, Range rows, std::byte* to) const;
  void transpose(Plane plane, Range lines, uint64_t item_bytes, Range rows, std::byte* to) const;
  void dequantize_transposed(Range rows, std::byte* to) const;
  void convert_codes(Range rows, std::byte* to) const;
  void transpose_awq_codes(Range rows, std::byte* to) const;
  void read_group_zero_points(int64_t group, Range rows, int8_t* to, int64_t stride) const;
  void unpack_zero_points(Range rows, int8_t* to) const;
  void check_values(const Matrix& part, const std::byte* packed) const;

  const StoredWeight& weight_;
  Matrix matrix_;  ///< The full matrix, even if the weight is a slice.
  Range columns_;
  Range groups_;
  Matrix column_slice_;  ///< `matrix_` restricted to `columns_`.
  int bits_;
  std::span<const File> shards_;
  std::vector<int32_t> permutation_;
  std::unique_ptr<const WeightReader> quantized_reader_;
};

}  // namespace shardfit
