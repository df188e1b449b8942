#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/file.h"
#include "checkpoint/stored_weight.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// Reads rows of a stored weight into the planes of its `Matrix`, whatever their layout on disk.
/// NaN codes, scales that are not finite and values that contradict the config are InputErrors that
/// name the tensor. Any number of threads may read at once.
class WeightReader {
 public:
  /// `shards` are those of `Checkpoint::fetch`. They and `weight` must outlive the reader. With
  /// `columns`, which `readable_columns` gave, it reads nothing of the others.
  WeightReader(const StoredWeight& weight, std::span<const File> shards,
               const Reporter& reporter = {}, std::optional<Range> columns = std::nullopt);

  /// The fewest columns around these that share no word and no group with the rest.
  static Range readable_columns(const Matrix& matrix, Range columns);

  /// Fills `packed` with the planes of `weight.matrix.slice(rows).slice_columns(columns)`.
  void read(Range rows, std::byte* packed) const;
  /// Only looks for those errors, in a direct weight. `scratch` is as large as for `read`.
  void check(Range rows, std::byte* scratch) const;

  /// The most that the reader holds, and that one `read` takes besides `packed`.
  static uint64_t working_bytes(const StoredWeight& weight);

 private:
  [[noreturn]] void reject(const TensorInfo& tensor, std::string_view problem) const;
  void read_bytes(const TensorInfo& tensor, uint64_t from, std::span<std::byte> to) const;
  /// Some words of a stored row, and one of padding.
  void read_words(Plane plane, int64_t row, Range some, std::vector<uint32_t>& to) const;

  /// From the rows of a view to those of its tensors, which the functions below take.
  Range stored_rows(Range rows) const;

  void read_order();
  void inspect_zero_points(const Reporter& reporter) const;

  void read_plane(Plane plane, Range rows, std::byte* to) const;
  void read_as_stored(Plane plane, Range rows, std::byte* to) const;
  /// `lines` are stored rows, and become columns.
  template <typename Item>
  void transpose_items(Plane plane, Range lines, Range rows, std::byte* to) const;
  void transpose(Plane plane, Range lines, uint64_t item_bytes, Range rows, std::byte* to) const;
  void expand(Range rows, std::byte* to) const;
  void convert_codes(Range rows, std::byte* to) const;
  void transpose_awq_codes(Range rows, std::byte* to) const;
  void read_group_zero_points(int64_t group, Range rows, int8_t* to, int64_t stride) const;
  void unpack_zero_points(Range rows, int8_t* to) const;
  void check_values(const Matrix& part, const std::byte* packed) const;

  const StoredWeight& weight_;
  Matrix matrix_;  ///< The whole, where the weight is a slice.
  Range columns_;
  Range groups_;
  Matrix narrowed_;  ///< `matrix_`, with only those.
  int bits_;
  std::span<const File> shards_;
  std::vector<int32_t> order_;
  std::unique_ptr<const WeightReader> coded_;
};

}  // namespace shardfit
