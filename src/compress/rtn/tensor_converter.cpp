#include "compress/rtn/tensor_converter.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

// The zero points of this many rows fill whole 32-bit words at any bit width.
constexpr int64_t kZeroPointRowAlignment = 32;
// Stacked experts are read in runs of this many columns, one run from each stored row.
constexpr int64_t kTransposedRun = 256;

const char* scale_dtype(ScaleType type) {
  constexpr std::array kNames = {"F32", "F16", "BF16", "F8_E4M3", "U8"};
  return kNames[static_cast<size_t>(type)];
}

/// compressed-tensors packs zero points like codes, but down the columns.
std::vector<uint32_t> packed_zero_points(const Matrix& matrix, const std::byte* packed) {
  const int bits = bits_of(matrix.encoding);
  const int64_t groups = matrix.groups();
  const auto* zeros = reinterpret_cast<const int8_t*>(packed + matrix.offset(Plane::zero_points));
  std::vector<uint32_t> words(ceil_div(matrix.rows * bits, 32) * groups);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const int64_t word = row * bits / 32;
    for (int64_t group = 0; group < groups; ++group) {
      const uint64_t field = zeros[row * groups + group] + (1 << (bits - 1));
      const uint64_t placed = field << (row * bits % 32);
      words[word * groups + group] |= static_cast<uint32_t>(placed);
      if (placed >> 32 != 0) words[(word + 1) * groups + group] |= placed >> 32;
    }
  }
  return words;
}

template <typename Element>
void read_transposed(const File& file, const TensorInfo& stack, Range rows, std::byte* target) {
  const int64_t inputs = stack.shape[1];
  const int64_t outputs = stack.shape[2];
  std::array<Element, kTransposedRun> run{};
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t count = std::min({kTransposedRun, rows.end - row, outputs - row % outputs});
    const int64_t first = row / outputs * inputs * outputs + row % outputs;
    auto* to = reinterpret_cast<Element*>(target) + (row - rows.begin) * inputs;
    for (int64_t input = 0; input < inputs; ++input) {
      file.read_at(stack.offset + (first + input * outputs) * sizeof(Element),
                   std::as_writable_bytes(std::span(run).first(count)));
      for (int64_t i = 0; i < count; ++i) to[i * inputs + input] = run[i];
    }
    row += count;
  }
}

}  // namespace

TensorConverter::TensorConverter(const TensorConversion& conversion, CompressedFormat format,
                                 bool f32_scales)
    : conversion_(conversion),
      source_matrix_(conversion.source_matrix()),
      quantized_matrix_(conversion.quantized_matrix()),
      upcasts_scales_(f32_scales && bytes_of(quantized_matrix_.scaling.type) == 2) {
  const int64_t alignment =
      conversion.role == TensorRole::stacked_experts ? kTransposedRun : kZeroPointRowAlignment;
  partition_ = {source_matrix_.rows, source_matrix_.row_bytes(),
                std::lcm(alignment, quantized_matrix_.scaling.block_rows)};

  const Matrix& matrix = quantized_matrix_;
  const auto add = [&](Plane plane, const char* suffix, const char* dtype,
                       std::vector<int64_t> shape) {
    planes_[plane] = {conversion_.name + suffix, dtype, std::move(shape), 0, matrix.bytes(plane)};
  };
  const int64_t rows = matrix.rows;
  const int64_t groups = matrix.groups();
  const auto row_bytes = static_cast<int64_t>(matrix.row_bytes());
  if (format == CompressedFormat::mxfp4) {
    const int64_t experts = conversion_.source->shape[0];
    add(Plane::codes, "_blocks", "U8", {experts, rows / experts, groups, row_bytes / groups});
    add(Plane::scales, "_scales", "U8", {experts, rows / experts, groups});
    return;
  }
  if (matrix.encoding >= Encoding::uint8) {
    add(Plane::codes, "_packed", "I32", {rows, row_bytes / 4});
    shape_ = {conversion_.name + "_shape", "I64", {2}, 0, 2 * sizeof(int64_t)};
  } else if (matrix.encoding == Encoding::e2m1) {
    add(Plane::codes, "_packed", "U8", {rows, row_bytes});
  } else {
    add(Plane::codes, "", matrix.encoding == Encoding::int8 ? "I8" : "F8_E4M3", {rows, row_bytes});
  }
  add(Plane::scales, format == CompressedFormat::fp8 ? "_scale_inv" : "_scale",
      upcasts_scales_ ? "F32" : scale_dtype(matrix.scaling.type),
      {ceil_div(rows, matrix.scaling.block_rows), groups});
  TensorInfo& scales = planes_[Plane::scales];
  if (conversion_.layer_recipe.per_tensor_scale) {
    scales.shape = {1};
    scales.bytes = bytes_of(matrix.scaling.type);
  }
  if (upcasts_scales_) scales.bytes *= 2;
  if (conversion_.layer_recipe.static_input_scale) {
    const std::string name = conversion_.module() + ".input_scale";
    input_scale_ = {name, conversion_.source->dtype, {1}, 0, source_matrix_.element_bytes()};
  }
  if (matrix.scaling.has_global_scale) add(Plane::global_scale, "_global_scale", "F32", {1});
  if (matrix.scaling.zero_points) {
    const int64_t words = ceil_div(rows * bits_of(matrix.encoding), 32);
    add(Plane::zero_points, "_zero_point", "I32", {words, groups});
    planes_[Plane::zero_points].bytes = 4 * words * groups;
  }
}

std::vector<TensorInfo> TensorConverter::outputs() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(planes_.size() + (shape_ ? 1 : 0) + (input_scale_ ? 1 : 0));
  for (const auto& [plane, tensor] : planes_) tensors.push_back(tensor);
  if (shape_) tensors.push_back(*shape_);
  if (input_scale_) tensors.push_back(*input_scale_);
  return tensors;
}

uint64_t TensorConverter::source_block_bytes() const {
  return round_up(partition_.rows_per_block() * partition_.row_bytes, 64);
}

uint64_t TensorConverter::scratch_bytes() const {
  return source_block_bytes() + quantized_matrix_.slice({0, partition_.rows_per_block()}).bytes();
}

uint64_t TensorConverter::working_bytes() const {
  return scratch_bytes() + quantize_thread_bytes(quantized_matrix_);
}

FloatRows TensorConverter::read(std::span<const File> shards, Range rows,
                                std::byte* scratch) const {
  const TensorInfo& source = *conversion_.source;
  const File& file = shards[source.shard];
  if (conversion_.role != TensorRole::stacked_experts) {
    file.read_at(source.offset + rows.begin * partition_.row_bytes,
                 {scratch, rows.size() * partition_.row_bytes});
  } else if (source_matrix_.encoding == Encoding::f32) {
    read_transposed<uint32_t>(file, source, rows, scratch);
  } else {
    read_transposed<uint16_t>(file, source, rows, scratch);
  }
  return {source_matrix_.slice(rows), scratch, source.name};
}

QuantError TensorConverter::convert(std::span<const File> shards, Range rows, float tensor_absmax,
                                    std::byte* scratch, const ShardWriter& writer) const {
  const FloatRows source_rows = read(shards, rows, scratch);
  std::byte* packed = scratch + source_block_bytes();
  ThreadPool single_thread(1);
  const QuantError error_sums =
      quantize(*conversion_.scheme, source_rows, packed, single_thread, tensor_absmax);
  write(rows, packed, writer);
  return error_sums;
}

void TensorConverter::write_input_scale(float input_absmax, const ShardWriter& writer) const {
  const bool is_integer = conversion_.scheme->inputs == Scheme::Inputs::int8_per_token;
  // The smallest normal f16 replaces a scale of zero.
  const float scale = std::max(input_absmax / (is_integer ? 127.5F : 448), 0x1p-14F);
  writer.write(input_scale_->name, 0, downcast_all(source_matrix_.encoding, std::span(&scale, 1)));
}

void TensorConverter::write(Range rows, const std::byte* packed, const ShardWriter& writer) const {
  const Matrix part = quantized_matrix_.slice(rows);
  for (const auto& [plane, tensor] : planes_) {
    if (plane == Plane::zero_points) {
      const std::vector<uint32_t> words = packed_zero_points(part, packed);
      writer.write(tensor.name, rows.begin * bits_of(part.encoding) / 8 * part.groups(),
                   std::as_bytes(std::span(words)));
    } else if (plane == Plane::scales && upcasts_scales_) {
      std::vector<float> scales(std::min(part.bytes(plane) / 2, tensor.bytes / 4));
      for (int64_t i = 0; i < std::ssize(scales); ++i) {
        scales[i] = scale_at(part.scaling.type, packed + part.offset(plane), i);
      }
      writer.write(tensor.name, 2 * quantized_matrix_.extent(plane, rows).begin,
                   std::as_bytes(std::span(scales)));
    } else if (plane != Plane::global_scale || rows.begin == 0) {
      writer.write(tensor.name, quantized_matrix_.extent(plane, rows).begin,
                   {packed + part.offset(plane), std::min(part.bytes(plane), tensor.bytes)});
    }
  }
  if (shape_ && rows.begin == 0) {
    writer.write(shape_->name, 0, std::as_bytes(std::span(conversion_.source->shape)));
  }
}

}  // namespace shardfit
