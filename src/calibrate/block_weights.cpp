#include "calibrate/block_weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "checkpoint/formats/weight_reader.h"
#include "quant/downcast.h"

namespace shardfit {
namespace {

/// Decodes a range of output channels to float32, in [outputs, inputs] order.
std::vector<float> decoded(const Matrix& matrix, const std::byte* bytes, Range outputs,
                           bool by_inputs) {
  const int64_t inputs = by_inputs ? matrix.rows : matrix.columns;
  std::vector<float> weight(outputs.size() * inputs);
  if (!by_inputs) {
    decode_tile(matrix, bytes, outputs, {0, inputs}, weight.data());
    return weight;
  }
  std::vector<float> line(outputs.size());
  for (int64_t input = 0; input < inputs; ++input) {
    decode_tile(matrix, bytes, {input, input + 1}, outputs, line.data());
    for (size_t output = 0; output < line.size(); ++output)
      weight[output * inputs + input] = line[output];
  }
  return weight;
}

Matrix as_stored(const Slab& slab) {
  return slab.is_transposed ? Matrix{slab.encoding, slab.inputs, slab.outputs}
                            : Matrix{slab.encoding, slab.outputs, slab.inputs};
}

std::vector<float> result_of(const Slab& slab, Range outputs) {
  return slab.is_packed()
             ? decoded(slab.quantized(), slab.result.data(), outputs, slab.is_across())
             : decoded(as_stored(slab), slab.result.data(), outputs, slab.is_transposed);
}

Range rows_of(const StoredWeight& source) {
  return {source.rows_before, source.rows_before + source.matrix.rows};
}

std::vector<float> read(const Slab& slab, Range outputs, std::span<const File> shards) {
  std::vector<std::byte> bytes(slab.stored.bytes);
  shards[slab.stored.shard].read_at(slab.stored.offset, bytes);
  largest_magnitude({as_stored(slab), bytes.data(), slab.conversion->name});  // Throws on NaN.
  return decoded(as_stored(slab), bytes.data(), outputs, slab.is_transposed);
}

}  // namespace

std::vector<std::byte> Slab::narrowed(std::span<const float> weight, bool by_inputs) const {
  if (!by_inputs) return shardfit::downcast_all(encoding, weight);
  std::vector<std::byte> bytes(stored.bytes);
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t input = 0; input < inputs; ++input) {
      downcast(encoding, weight[output * inputs + input], bytes.data(), input * outputs + output);
    }
  }
  return bytes;
}

BlockWeights::BlockWeights(const Graph& model, const WeightSelection& selection,
                           std::span<const File> shards)
    : model_(model), selection_(selection), shards_(shards) {
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.name == conversion.source->name) conversions_[conversion.name] = &conversion;
  }
}

const TensorConversion& BlockWeights::conversion_of(ParameterId id, int64_t expert) const {
  return *conversions_.at(model_.parameters[id].source(expert).tensors.at(Plane::codes).name);
}

Slab& BlockWeights::slab_of(ParameterId id, int64_t expert) {
  const StoredWeight& source = model_.parameters[id].source(expert);
  const TensorInfo& tensor = source.tensors.at(Plane::codes);
  const auto [entry, is_new] = slabs_.try_emplace({tensor.shard, tensor.offset});
  if (!is_new) return entry->second;
  const TensorConversion& conversion = conversion_of(id, expert);
  const Matrix whole = source.full_matrix();
  return entry->second = {.conversion = &conversion,
                          .name = conversion.role == TensorRole::stacked_experts
                                      ? fmt::format("{}.{}.{}", conversion.module(), expert,
                                                    leaf_of(conversion.name))
                                      : conversion.module(),
                          .stored = {tensor.shard, tensor.offset, tensor.bytes},
                          .encoding = whole.encoding,
                          .outputs = whole.rows,
                          .inputs = whole.columns,
                          .is_transposed = source.is_transposed()};
}

std::vector<Slab*> BlockWeights::slabs_of(std::span<const ParameterId> ids, int64_t expert) {
  std::vector<Slab*> slabs;
  for (const ParameterId id : ids) {
    if (Slab* slab = &slab_of(id, expert); std::ranges::count(slabs, slab) == 0)
      slabs.push_back(slab);
  }
  return slabs;
}

std::vector<float> BlockWeights::original(const Slab& slab) const {
  return read(slab, {0, slab.outputs}, shards_);
}

std::vector<float> BlockWeights::original_row(ParameterId id, int64_t row) const {
  const StoredWeight& source = model_.parameters[id].source();
  const Matrix matrix = source.matrix.slice({row, row + 1});
  std::vector<std::byte> bytes(matrix.bytes());
  WeightReader(source, shards_).read({row, row + 1}, bytes.data());
  return decoded(matrix, bytes.data(), {0, 1}, false);
}

std::vector<float> BlockWeights::current(ParameterId id, int64_t expert) {
  if (reader_) return reader_(id, expert);
  const Slab& slab = slab_of(id, expert);
  const Range rows = rows_of(model_.parameters[id].source(expert));
  if (slab.result.empty()) return read(slab, rows, shards_);
  return result_of(slab, rows);
}

void BlockWeights::measure(Slab& slab, std::span<const float> stretch) const {
  constexpr int64_t kRowsAtOnce = 64;
  const std::vector<float> before = original(slab);
  for (int64_t first = 0; first < slab.outputs; first += kRowsAtOnce) {
    const std::vector<float> after =
        result_of(slab, {first, std::min(first + kRowsAtOnce, slab.outputs)});
    for (size_t row = 0; row < after.size(); row += slab.inputs) {
      const float* weights = &before[first * slab.inputs + row];
      for (int64_t input = 0; input < slab.inputs; ++input) {
        const double change = after[row + input] / stretch[input] - weights[input];
        slab.distortion += {change * change, double{weights[input]} * weights[input]};
      }
    }
  }
}

// Prefers the quantized layout, because its kernels are faster.
Matrix BlockWeights::matrix_of(ParameterId id) {
  const Parameter& parameter = model_.parameters[id];
  std::optional<Matrix> common;
  for (int64_t expert = 0; expert < parameter.count(); ++expert) {
    const Slab& slab = slab_of(id, expert);
    if (!slab.is_packed() || slab.is_across()) return parameter.matrix;
    const Matrix own = slab.quantized().slice(rows_of(parameter.source(expert)));
    if (common.value_or(own) != own) return parameter.matrix;
    common = own;
  }
  return common.value_or(parameter.matrix);
}

std::vector<std::byte> BlockWeights::bytes_of(ParameterId id, int64_t expert,
                                              const Matrix& matrix) {
  if (!is_quantized(matrix.encoding)) return downcast_all(matrix.encoding, current(id, expert));
  const Slab& slab = slab_of(id, expert);
  std::vector<std::byte> bytes(matrix.bytes());
  copy_tile(slab.quantized(), slab.result.data(), rows_of(model_.parameters[id].source(expert)),
            {0, slab.inputs}, bytes.data());
  return bytes;
}

void BlockWeights::flush(ModelWriter* writer, ModelWriter::Completed& done) {
  for (const auto& [place, slab] : std::exchange(slabs_, {})) {
    if (writer == nullptr || slab.result.empty()) continue;
    const size_t index = slab.conversion - selection_.conversions.data();
    const uint64_t offset = slab.stored.offset - slab.conversion->source->offset;
    done[index] += slab.distortion;
    if (!slab.is_packed()) {
      writer->files().write(slab.conversion->name, offset, slab.result);
      continue;
    }
    const int64_t rows = slab.plain().rows;
    const TensorConverter& converter = writer->converter(index);
    converter.write(Range{0, rows}.shifted(static_cast<int64_t>(offset / slab.stored.bytes) * rows),
                    slab.result.data(), writer->files());
    if (slab.treatment().static_input_scale)
      converter.write_input_scale(slab.largest_input, writer->files());
  }
}

}  // namespace shardfit
