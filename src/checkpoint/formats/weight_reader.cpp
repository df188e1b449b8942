#include "checkpoint/formats/weight_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

using PackedWords = std::vector<uint32_t>;

constexpr int64_t kWordBits = 32;
constexpr int64_t kWordBytes = 4;
/// Where AWQ puts each of the eight fields of a word.
constexpr std::array kAwqShifts = {0, 16, 4, 20, 8, 24, 12, 28};
// A transpose buffers enough stored rows to fill one output cache line, and at most `kMaxRunItems`
// items of each row.
constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kMaxRunItems = 4096;

/// Returns the field that starts at `bit`. `words` must end with one word of padding.
uint32_t field_at(const PackedWords& words, int64_t bit, int bits) {
  uint64_t pair = 0;
  std::memcpy(&pair, &words[bit / kWordBits], sizeof(pair));
  return (pair >> (bit % kWordBits)) & ((1U << bits) - 1);
}

int64_t first_bit(StorageLayout layout, int64_t index, int bits) {
  if (layout == StorageLayout::awq) return index / 8 * kWordBits + kAwqShifts[index % 8];
  if (layout != StorageLayout::pack_quantized_legacy) return index * bits;
  const int64_t fields_per_word = kWordBits / bits;
  return index / fields_per_word * kWordBits + index % fields_per_word * bits;
}

/// Returns the range of words that holds a range of fields.
Range words_of(StorageLayout layout, Range fields, int bits) {
  return {first_bit(layout, fields.begin, bits) / kWordBits,
          ceil_div(first_bit(layout, fields.end - 1, bits) + bits, kWordBits)};
}

int8_t to_signed(uint32_t field, int bits) {
  return static_cast<int8_t>(static_cast<int>(field) - (1 << (bits - 1)));
}

}  // namespace

WeightReader::WeightReader(const StoredWeight& weight, std::span<const File> shards,
                           const Reporter& reporter, std::optional<Range> columns)
    : weight_(weight),
      matrix_(weight.full_matrix()),
      columns_(columns.value_or(Range{0, matrix_.columns})),
      groups_(matrix_.groups_of(columns_)),
      column_slice_(matrix_.slice_columns(columns_)),
      bits_(bits_of(matrix_.encoding)),
      shards_(shards) {
  if (weight.quantized_source)
    quantized_reader_ = std::make_unique<WeightReader>(*weight.quantized_source, shards, reporter);
  if (weight.layout == StorageLayout::transposed) return;
  if (const auto& tensor = weight.shape_tensor) {
    const std::vector<int64_t> expected = {matrix_.rows, matrix_.columns};
    std::vector<int64_t> shape(expected.size());
    read_bytes(*tensor, 0, std::as_writable_bytes(std::span(shape)));
    if (shape != expected) {
      reject(*tensor, fmt::format("holds {}, but config.json calls for {}", shape_text(shape),
                                  shape_text(expected)));
    }
  }
  if (weight.tensors.contains(Plane::permutation)) read_g_idx();
  if (weight.is_transposed()) check_zero_points(reporter);
}

Range WeightReader::readable_columns(const Matrix& matrix, Range columns) {
  if (!is_quantized(matrix.encoding)) return columns;
  const int64_t word_aligned_columns =
      kWordBits / std::gcd<int64_t>(kWordBits, bits_of(matrix.encoding));
  const int64_t step =
      std::lcm(word_aligned_columns, matrix.groups() > 1 ? matrix.scaling.group : 1);
  return columns.aligned_outward(step).intersect({0, matrix.columns});
}

uint64_t WeightReader::working_bytes(const StoredWeight& weight) {
  if (weight.is_directly_readable()) return 0;
  const Matrix& matrix = weight.matrix;
  // This covers eight stored AWQ rows, or a few words for each column.
  uint64_t bytes = 2 * kWordBytes * matrix.rows + 4 * kWordBytes * matrix.columns;
  if (weight.is_transposed())
    bytes += kCacheLineBytes * (std::min(matrix.rows, kMaxRunItems) + kCacheLineBytes);
  if (const auto& quantized = weight.quantized_source) {
    bytes += working_bytes(*quantized) + quantized->matrix.slice({0, 1}).bytes();
  }
  return bytes;
}

void WeightReader::reject(const TensorInfo& tensor, std::string_view problem) const {
  fail("{}: tensor {} {}", printable(shards_[tensor.shard].path().string()), quote(tensor.name),
       problem);
}

void WeightReader::read_bytes(const TensorInfo& tensor, uint64_t from,
                              std::span<std::byte> to) const {
  shards_[tensor.shard].read_at(tensor.offset + from, to);
}

void WeightReader::read_words(Plane plane, int64_t row, Range words, PackedWords& to) const {
  const TensorInfo& tensor = weight_.tensors.at(plane);
  to.resize(words.size() + 1);
  read_bytes(tensor, (row * tensor.shape.back() + words.begin) * kWordBytes,
             std::as_writable_bytes(std::span(to).first(words.size())));
}

void WeightReader::read_g_idx() {
  const TensorInfo& tensor = weight_.tensors.at(Plane::permutation);
  std::vector<int32_t> groups(matrix_.columns);
  read_bytes(tensor, 0, std::as_writable_bytes(std::span(groups)));
  permutation_.resize(groups.size());
  std::iota(permutation_.begin(), permutation_.end(), 0);
  // compressed-tensors writes -1 if the columns are not permuted.
  if (std::ranges::count(groups, -1) > 0) return;
  if (matrix_.scaling.act_order) {
    std::ranges::stable_sort(permutation_, {}, [&](int32_t column) { return groups[column]; });
  }
  for (int64_t position = 0; position < matrix_.columns; ++position) {
    if (groups[permutation_[position]] == position / matrix_.scaling.group) continue;
    if (!matrix_.scaling.act_order) {
      reject(tensor, "permutes the columns, but the config does not set desc_act");
    }
    reject(tensor, fmt::format("must put {} columns in each of the groups from 0 to {}",
                               matrix_.scaling.group, matrix_.groups() - 1));
  }
}

void WeightReader::check_zero_points(const Reporter& reporter) const {
  const TensorInfo& tensor = weight_.tensors.at(Plane::zero_points);
  const Range rows = stored_rows({0, weight_.matrix.rows});
  std::vector<int8_t> zeros(rows.size());
  bool wrapped = false;
  for (int64_t group = groups_.begin; group < groups_.end; ++group) {
    read_group_zero_points(group, rows, zeros.data(), 1);
    if (!matrix_.scaling.zero_points && std::ranges::count(zeros, 0) != rows.size()) {
      reject(tensor, "is not symmetric, as the config says; correct its sym or checkpoint_format");
    }
    wrapped |=
        weight_.layout == StorageLayout::gptq && std::ranges::count(zeros, to_signed(0, bits_)) > 0;
  }
  if (!wrapped) return;
  reporter.warn(
      fmt::format("tensor {} holds a {}, on which GPTQ's libraries disagree; it is read as a zero "
                  "point of 0, as GPTQModel does",
                  quote(tensor.name), (1 << bits_) - 1));
}

void WeightReader::read(Range rows, std::byte* packed) const {
  const Matrix part = weight_.matrix.slice(rows).slice_columns(columns_);
  for (const Plane plane : kPlanes) {
    if (part.bytes(plane) > 0) read_plane(plane, stored_rows(rows), packed + part.offset(plane));
  }
  check_values(part, packed);
}

void WeightReader::check(Range rows, std::byte* scratch) const {
  const Matrix part = weight_.matrix.slice(rows);
  for (const Plane plane : {Plane::codes, Plane::scales, Plane::global_scale}) {
    const bool always_valid =
        plane == Plane::codes && is_quantized(part.encoding) && part.encoding != Encoding::e4m3;
    if (!always_valid && part.bytes(plane) > 0)
      read_plane(plane, stored_rows(rows), scratch + part.offset(plane));
  }
  check_values(part, scratch);
}

void WeightReader::read_plane(Plane plane, Range rows, std::byte* to) const {
  const StorageLayout layout = weight_.layout;
  if (plane == Plane::permutation) {
    std::memcpy(to, permutation_.data(), matrix_.bytes(plane));
  } else if (layout == StorageLayout::int8_vector) {
    std::vector<int8_t> integers(columns_.size());
    read_bytes(weight_.tensors.at(plane), columns_.begin,
               std::as_writable_bytes(std::span(integers)));
    std::ranges::copy(integers, reinterpret_cast<float*>(to));
  } else if (quantized_reader_) {
    dequantize_transposed(rows, to);
  } else if (layout == StorageLayout::transposed) {
    transpose(plane, columns_, matrix_.element_bytes(), rows, to);
  } else if (plane == Plane::codes &&
             (layout > StorageLayout::pack_quantized || matrix_.scaling.act_order)) {
    convert_codes(rows, to);
  } else if (plane == Plane::scales && weight_.is_transposed()) {
    transpose(plane, groups_, bytes_of(matrix_.scaling.type), rows, to);
  } else if (plane == Plane::zero_points && weight_.is_transposed()) {
    for (int64_t i = 0; i < groups_.size(); ++i) {
      read_group_zero_points(groups_.begin + i, rows, reinterpret_cast<int8_t*>(to) + i,
                             groups_.size());
    }
  } else if (plane == Plane::zero_points && weight_.tensors.at(plane).dtype == "I32") {
    unpack_zero_points(rows, reinterpret_cast<int8_t*>(to));
  } else {
    read_as_stored(plane, rows, to);
  }
}

void WeightReader::read_as_stored(Plane plane, Range rows, std::byte* to) const {
  const TensorInfo& tensor = weight_.tensors.at(plane);
  const Range bytes = matrix_.extent(plane, rows);
  const int64_t stride = matrix_.extent(plane, {0, 1}).size();
  const int64_t length = column_slice_.extent(plane, {0, 1}).size();
  const int64_t skipped = plane == Plane::codes ? columns_.begin * bits_ / 8
                                                : groups_.begin * (stride / matrix_.groups());
  if (length == stride) {
    return read_bytes(tensor, bytes.begin, {to, static_cast<size_t>(bytes.size())});
  }
  for (int64_t line = bytes.begin; line < bytes.end; line += stride, to += length) {
    read_bytes(tensor, line + skipped, {to, static_cast<size_t>(length)});
  }
}

template <typename Item>
void WeightReader::transpose_items(Plane plane, Range lines, Range rows, std::byte* to) const {
  constexpr int64_t kLines = kCacheLineBytes / sizeof(Item);
  const TensorInfo& tensor = weight_.tensors.at(plane);
  const int64_t width = lines.size();
  // The padding keeps the lines in different sets of the cache.
  const int64_t stride = std::min(rows.size(), kMaxRunItems) + kLines;
  std::vector<Item> buffer(kLines * stride);
  for (int64_t first = rows.begin; first < rows.end; first += kMaxRunItems) {
    const int64_t run = std::min(kMaxRunItems, rows.end - first);
    for (int64_t column = 0; column < width; column += kLines) {
      const int64_t count = std::min(kLines, width - column);
      for (int64_t i = 0; i < count; ++i) {
        read_bytes(tensor, ((lines.begin + column + i) * matrix_.rows + first) * sizeof(Item),
                   std::as_writable_bytes(std::span(buffer).subspan(i * stride, run)));
      }
      for (int64_t row = 0; row < run; ++row) {
        std::byte* target = to + ((first - rows.begin + row) * width + column) * sizeof(Item);
        for (int64_t i = 0; i < count; ++i) {
          std::memcpy(target + i * sizeof(Item), &buffer[i * stride + row], sizeof(Item));
        }
      }
    }
  }
}

void WeightReader::transpose(Plane plane, Range lines, uint64_t item_bytes, Range rows,
                             std::byte* to) const {
  if (item_bytes == sizeof(uint16_t)) return transpose_items<uint16_t>(plane, lines, rows, to);
  transpose_items<uint32_t>(plane, lines, rows, to);
}

// After the transpose, each quantization group runs down a column. No kernel is fast for that, so
// the weight is dequantized once.
void WeightReader::dequantize_transposed(Range rows, std::byte* to) const {
  const Matrix& stored = weight_.quantized_source->matrix;
  std::vector<std::byte> packed(stored.slice({0, 1}).bytes());
  std::vector<float> values(rows.size());
  for (int64_t column = 0; column < columns_.size(); ++column) {
    const Range line = Range{column, column + 1}.shifted(columns_.begin);
    quantized_reader_->read(line, packed.data());
    decode_tile(stored.slice(line), packed.data(), {0, 1}, rows, values.data());
    for (int64_t row = 0; row < rows.size(); ++row) {
      std::memcpy(to + (row * columns_.size() + column) * sizeof(float), &values[row],
                  sizeof(float));
    }
  }
}

void WeightReader::convert_codes(Range rows, std::byte* to) const {
  const StorageLayout layout = weight_.layout;
  const uint64_t row_bytes = column_slice_.row_bytes();
  const Range words = words_of(layout, columns_, bits_);
  if (layout == StorageLayout::awq) {
    transpose_awq_codes(rows, to);
  } else if (weight_.is_transposed()) {
    transpose(Plane::codes, words, kWordBytes, rows, to);
  }
  if (weight_.is_transposed() && !matrix_.scaling.act_order) return;

  std::vector<int32_t> starts(columns_.size());
  for (int64_t position = 0; position < columns_.size(); ++position) {
    const int64_t column =
        matrix_.scaling.act_order ? permutation_[position] : columns_.begin + position;
    starts[position] =
        static_cast<int32_t>(first_bit(layout, column, bits_) - words.begin * kWordBits);
  }
  PackedWords stored(words.size() + 1);
  PackedWords repacked(words.size() + 1);
  for (int64_t row = rows.begin; row < rows.end; ++row, to += row_bytes) {
    if (weight_.is_transposed()) {
      std::memcpy(stored.data(), to, row_bytes);
    } else {
      read_words(Plane::codes, row, words, stored);
    }
    uint32_t* next = repacked.data();
    uint64_t pending = 0;
    int64_t filled = 0;
    for (const int32_t start : starts) {
      pending |= uint64_t{field_at(stored, start, bits_)} << filled;
      filled += bits_;
      if (filled < kWordBits) continue;
      *next++ = static_cast<uint32_t>(pending);
      pending >>= kWordBits;
      filled -= kWordBits;
    }
    *next = static_cast<uint32_t>(pending);
    std::memcpy(to, repacked.data(), row_bytes);
  }
}

// Eight stored rows make one word of each output row.
void WeightReader::transpose_awq_codes(Range rows, std::byte* to) const {
  const Range words = words_of(StorageLayout::awq, {rows.begin, round_up(rows.end, 8)}, bits_);
  std::array<PackedWords, 8> stored;
  for (int64_t first = columns_.begin; first < columns_.end; first += 8) {
    for (int64_t i = 0; i < 8; ++i) {
      stored[i].assign(words.size() + 1, 0);
      if (first + i < columns_.end) read_words(Plane::codes, first + i, words, stored[i]);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      uint32_t word = 0;
      for (int i = 0; i < 8; ++i) {
        word |= ((stored[i][row / 8 - words.begin] >> kAwqShifts[row % 8]) & 0xf) << (4 * i);
      }
      std::memcpy(
          to + (row - rows.begin) * column_slice_.row_bytes() + (first - columns_.begin) / 2, &word,
          kWordBytes);
    }
  }
}

void WeightReader::read_group_zero_points(int64_t group, Range rows, int8_t* to,
                                          int64_t stride) const {
  const StorageLayout layout = weight_.layout;
  const Range words = words_of(layout, rows, bits_);
  const uint32_t mask = (1U << bits_) - 1;
  PackedWords stored;
  read_words(Plane::zero_points, group, words, stored);
  // GPTQModel subtracts one from all fields of a word at once, so a zero borrows from its
  // neighbour.
  const bool straddling = kWordBits % bits_ != 0;
  if (layout == StorageLayout::gptq && !straddling) {
    for (uint32_t& word : stored) word += UINT32_MAX / mask;
  }
  const uint32_t added = layout == StorageLayout::gptq && straddling ? 1 : 0;
  for (int64_t row = rows.begin; row < rows.end; ++row, to += stride) {
    const int64_t bit = first_bit(layout, row, bits_) - words.begin * kWordBits;
    *to = to_signed((field_at(stored, bit, bits_) + added) & mask, bits_);
  }
}

// A field runs down a column of words, and may continue in the stored row below.
void WeightReader::unpack_zero_points(Range rows, int8_t* to) const {
  PackedWords upper;
  PackedWords lower;
  for (int64_t row = rows.begin, loaded_row = -1; row < rows.end; ++row) {
    const Range words = words_of(weight_.layout, {row, row + 1}, bits_);
    if (loaded_row != words.begin)
      read_words(Plane::zero_points, loaded_row = words.begin, groups_, upper);
    if (words.size() > 1) read_words(Plane::zero_points, loaded_row + 1, groups_, lower);
    const int64_t shift = first_bit(weight_.layout, row, bits_) % kWordBits;
    for (int64_t group = 0; group < groups_.size(); ++group) {
      const uint64_t pair = upper[group] | (words.size() > 1 ? uint64_t{lower[group]} << 32 : 0);
      *to++ = to_signed((pair >> shift) & ((1U << bits_) - 1), bits_);
    }
  }
}

void WeightReader::check_values(const Matrix& part, const std::byte* packed) const {
  constexpr const char* kHint = "; the file is damaged, or its quantization failed";
  const auto check_finite_nonzero = [&](const TensorInfo& tensor, float value) {
    if (!std::isfinite(value) || value == 0) reject(tensor, fmt::format("is {}{}", value, kHint));
  };
  const TensorInfo& codes = weight_.tensors.at(Plane::codes);
  if (!is_quantized(part.encoding)) {
    if (!is_activation_scale(weight_.name) || !weight_.name.ends_with("_scale")) return;
    float scale = 0;
    decode_tile(part, packed, {0, 1}, {0, 1}, &scale);
    return check_finite_nonzero(codes, scale);
  }
  if (part.encoding == Encoding::e4m3) {
    uint8_t largest = 0;  // A reduction, so that it is vectorized.
    for (const std::byte code : std::span(packed, part.bytes(Plane::codes))) {
      largest = std::max<uint8_t>(largest, static_cast<uint8_t>(code) & 0x7f);
    }
    if (is_e4m3_nan(largest)) reject(codes, fmt::format("holds a code that means NaN{}", kHint));
  }
  const std::byte* scales = packed + part.offset(Plane::scales);
  const auto count = static_cast<int64_t>(part.bytes(Plane::scales) / bytes_of(part.scaling.type));
  for (int64_t i = 0; i < count; ++i) {
    const float scale = scale_at(part.scaling.type, scales, i);
    if (std::isfinite(scale)) continue;
    reject(weight_.tensors.at(Plane::scales), fmt::format("holds a scale of {}{}", scale, kHint));
  }
  if (part.scaling.has_global_scale) {
    check_finite_nonzero(weight_.tensors.at(Plane::global_scale),
                         scale_at(ScaleType::f32, packed + part.offset(Plane::global_scale), 0));
  }
}

}  // namespace shardfit
