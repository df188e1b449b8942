#include "compress/convert.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "checkpoint/safetensors/stream_writer.h"
#include "quant/downcast.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

// The zero points of this many rows fill whole 32-bit words at any bit width.
constexpr int64_t kRowsPerWords = 32;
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

Converter::Converter(const Conversion& conversion, CompressedFormat format, bool wide_scales)
    : conversion_(conversion) {
  const TensorInfo& source = *conversion.source;
  if (conversion.scheme) {
    plain_ = conversion.plain();
    quantized_ = conversion.quantized();
    const int64_t least =
        conversion.role == TensorRole::stacked_experts ? kTransposedRun : kRowsPerWords;
    cut_ = {plain_.rows, plain_.row_bytes(), std::lcm(least, quantized_.scaling.block_rows)};
    widens_scales_ = wide_scales && bytes_of(quantized_.scaling.type) == 2;
    declare(format);
    return;
  }
  const std::optional<Encoding> encoding = encoding_of_dtype(source.dtype);
  const bool is_checked = encoding && conversion.role != TensorRole::buffer;
  plain_ = is_checked ? Matrix{*encoding, element_count(source.shape), 1}
                      : Matrix{Encoding::int8, static_cast<int64_t>(source.bytes), 1};
  cut_ = {plain_.rows, plain_.row_bytes()};
  planes_[Plane::codes] = source;
}

void Converter::declare(CompressedFormat format) {
  const Matrix& matrix = quantized_;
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
      widens_scales_ ? "F32" : scale_dtype(matrix.scaling.type),
      {ceil_div(rows, matrix.scaling.block_rows), groups});
  TensorInfo& scales = planes_[Plane::scales];
  if (conversion_.treatment.one_scale) {
    scales.shape = {1};
    scales.bytes = bytes_of(matrix.scaling.type);
  }
  if (widens_scales_) scales.bytes *= 2;
  if (conversion_.treatment.static_inputs) {
    input_scale_ = {conversion_.module() + ".input_scale",
                    conversion_.source->dtype,
                    {1},
                    0,
                    plain_.element_bytes()};
  }
  if (matrix.scaling.has_global_scale) add(Plane::global_scale, "_global_scale", "F32", {1});
  if (matrix.scaling.zero_points) {
    const int64_t words = ceil_div(rows * bits_of(matrix.encoding), 32);
    add(Plane::zero_points, "_zero_point", "I32", {words, groups});
    planes_[Plane::zero_points].bytes = 4 * words * groups;
  }
}

std::vector<TensorInfo> Converter::outputs() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(planes_.size() + (shape_ ? 1 : 0) + (input_scale_ ? 1 : 0));
  for (const auto& [plane, tensor] : planes_) tensors.push_back(tensor);
  if (shape_) tensors.push_back(*shape_);
  if (input_scale_) tensors.push_back(*input_scale_);
  return tensors;
}

uint64_t Converter::plain_piece_bytes() const {
  return round_up(cut_.piece_rows() * cut_.row_bytes, 64);
}

uint64_t Converter::scratch_bytes() const {
  if (!conversion_.scheme) return plain_piece_bytes();
  return plain_piece_bytes() + quantized_.slice({0, cut_.piece_rows()}).bytes();
}

uint64_t Converter::working_bytes() const {
  return scratch_bytes() + (conversion_.scheme ? quantize_thread_bytes(quantized_) : 0);
}

FloatRows Converter::read(std::span<const File> shards, Range rows, std::byte* scratch) const {
  const TensorInfo& source = *conversion_.source;
  const File& file = shards[source.shard];
  if (!conversion_.scheme || conversion_.role != TensorRole::stacked_experts) {
    file.read_at(source.offset + rows.begin * cut_.row_bytes,
                 {scratch, rows.size() * cut_.row_bytes});
  } else if (plain_.encoding == Encoding::f32) {
    read_transposed<uint32_t>(file, source, rows, scratch);
  } else {
    read_transposed<uint16_t>(file, source, rows, scratch);
  }
  return {plain_.slice(rows), scratch, source.name};
}

float Converter::largest(std::span<const File> shards, Range rows, std::byte* scratch) const {
  return largest_magnitude(read(shards, rows, scratch));
}

QuantError Converter::convert(std::span<const File> shards, Range rows, float largest,
                              std::byte* scratch, const CheckpointWriter& writer) const {
  const FloatRows plain = read(shards, rows, scratch);
  if (!conversion_.scheme) {
    if (!is_quantized(plain_.encoding)) largest_magnitude(plain);  // Refuses NaN.
    writer.write(conversion_.name, rows.begin * cut_.row_bytes,
                 {scratch, rows.size() * cut_.row_bytes});
    return {};
  }
  std::byte* packed = scratch + plain_piece_bytes();
  ThreadPool alone(1);
  const QuantError distortion = quantize(*conversion_.scheme, plain, packed, alone, largest);
  write(rows, packed, writer);
  return distortion;
}

void Converter::write_input_scale(float largest, const CheckpointWriter& writer) const {
  const bool is_integer = conversion_.scheme->inputs == Scheme::Inputs::int8_per_token;
  // The smallest normal f16 replaces a scale of zero.
  const float scale = std::max(largest / (is_integer ? 127.5F : 448), 0x1p-14F);
  writer.write(input_scale_->name, 0, downcast_all(plain_.encoding, std::span(&scale, 1)));
}

void Converter::write(Range rows, const std::byte* packed, const CheckpointWriter& writer) const {
  const Matrix part = quantized_.slice(rows);
  for (const auto& [plane, tensor] : planes_) {
    if (plane == Plane::zero_points) {
      const std::vector<uint32_t> words = packed_zero_points(part, packed);
      writer.write(tensor.name, rows.begin * bits_of(part.encoding) / 8 * part.groups(),
                   std::as_bytes(std::span(words)));
    } else if (plane == Plane::scales && widens_scales_) {
      std::vector<float> scales(std::min(part.bytes(plane) / 2, tensor.bytes / 4));
      for (int64_t i = 0; i < std::ssize(scales); ++i) {
        scales[i] = scale_at(part.scaling.type, packed + part.offset(plane), i);
      }
      writer.write(tensor.name, 2 * quantized_.extent(plane, rows).begin,
                   std::as_bytes(std::span(scales)));
    } else if (plane != Plane::global_scale || rows.begin == 0) {
      writer.write(tensor.name, quantized_.extent(plane, rows).begin,
                   {packed + part.offset(plane), std::min(part.bytes(plane), tensor.bytes)});
    }
  }
  if (shape_ && rows.begin == 0) {
    writer.write(shape_->name, 0, std::as_bytes(std::span(conversion_.source->shape)));
  }
}

}  // namespace shardfit
