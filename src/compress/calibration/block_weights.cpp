#include "compress/calibration/block_weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "model/graph/dataflow.h"
#include "quant/downcast.h"
#include "train/float_weight_reader.h"

namespace shardfit {
namespace {

/// Decodes a range of output channels to float32, in [outputs, inputs] order.
std::vector<float> decoded(const Matrix& matrix, const std::byte* bytes, Range outputs,
                           bool input_major) {
  const int64_t inputs = input_major ? matrix.rows : matrix.columns;
  std::vector<float> weight(outputs.size() * inputs);
  if (!input_major) {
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

std::vector<float> result_of(const WeightEntry& entry, Range outputs) {
  return entry.is_packed()
             ? decoded(entry.quantized(), entry.result.data(), outputs,
                       entry.has_transposed_groups())
             : decoded(entry.as_stored(), entry.result.data(), outputs, entry.is_transposed);
}

Range rows_of(const StoredWeight& source) {
  return {source.rows_before, source.rows_before + source.matrix.rows};
}

std::vector<float> read(const WeightEntry& entry, Range outputs, std::span<const File> shards) {
  std::vector<std::byte> bytes(entry.stored.bytes);
  shards[entry.stored.shard].read_at(entry.stored.offset, bytes);
  largest_magnitude({entry.as_stored(), bytes.data(), entry.conversion->name});  // Throws on NaN.
  return decoded(entry.as_stored(), bytes.data(), outputs, entry.is_transposed);
}

}  // namespace

std::vector<std::byte> WeightEntry::to_stored_dtype(std::span<const float> weight,
                                                    bool input_major) const {
  if (!input_major) return shardfit::downcast_all(encoding, weight);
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

WeightEntry& BlockWeights::entry_of(ParameterId id, int64_t expert) {
  const StoredWeight& source = model_.parameters[id].source(expert);
  const TensorInfo& tensor = source.tensors.at(Plane::codes);
  const auto [found, is_new] = entries_.try_emplace({tensor.shard, tensor.offset});
  if (!is_new) return found->second;
  const TensorConversion& conversion = conversion_of(id, expert);
  const Matrix whole = source.full_matrix();
  return found->second = {.conversion = &conversion,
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

std::vector<WeightEntry*> BlockWeights::entries_of(std::span<const ParameterId> ids,
                                                   int64_t expert) {
  std::vector<WeightEntry*> entries;
  for (const ParameterId id : ids) {
    if (WeightEntry* entry = &entry_of(id, expert); std::ranges::count(entries, entry) == 0)
      entries.push_back(entry);
  }
  return entries;
}

std::vector<float> BlockWeights::original(const WeightEntry& entry) const {
  return read(entry, {0, entry.outputs}, shards_);
}

std::vector<float> BlockWeights::original_row(ParameterId id, int64_t row) const {
  return train::read_floats(model_.parameters[id].source(), shards_, {row, row + 1});
}

std::vector<float> BlockWeights::current(ParameterId id, int64_t expert) {
  if (reader_) return reader_(id, expert);
  const WeightEntry& entry = entry_of(id, expert);
  const Range rows = rows_of(model_.parameters[id].source(expert));
  if (entry.result.empty()) return read(entry, rows, shards_);
  return result_of(entry, rows);
}

void BlockWeights::measure_distortion(WeightEntry& entry,
                                      std::span<const float> channel_scales) const {
  constexpr int64_t kChunkRows = 64;
  const std::vector<float> before = original(entry);
  for (int64_t first = 0; first < entry.outputs; first += kChunkRows) {
    const std::vector<float> after =
        result_of(entry, {first, std::min(first + kChunkRows, entry.outputs)});
    for (size_t row = 0; row < after.size(); row += entry.inputs) {
      const float* weights = &before[first * entry.inputs + row];
      for (int64_t input = 0; input < entry.inputs; ++input) {
        const double change = after[row + input] / channel_scales[input] - weights[input];
        entry.distortion += {change * change, double{weights[input]} * weights[input]};
      }
    }
  }
}

// Prefers the quantized layout, because its kernels are faster. Embeddings are never changed.
void BlockWeights::override_parameters(ExtractedGraph& part, bool is_dry_run) {
  for (const PlacementUnit& unit : part.graph.units) {
    for (const ParameterId local :
         parameters_of(std::span(unit.nodes).subspan(unit.is_embedding() ? 1 : 0))) {
      Parameter& parameter = part.graph.parameters[local];
      const ParameterId id = part.parameter_origins[local];
      bool is_changed = reader_ != nullptr;
      std::vector<Matrix> layouts;
      for (int64_t expert = 0; expert < parameter.count(); ++expert) {
        const WeightEntry& entry = entry_of(id, expert);
        const bool is_packed =
            is_dry_run ? entry.conversion->scheme.has_value() : entry.is_packed();
        is_changed |= is_packed || !entry.result.empty() ||
                      (is_dry_run && entry.recipe().pruning.has_value());
        layouts.push_back(is_packed && !entry.has_transposed_groups()
                              ? entry.quantized().slice(rows_of(parameter.source(expert)))
                              : parameter.matrix);
      }
      if (!is_changed) continue;
      if (std::ranges::count(layouts, layouts.front()) == parameter.count())
        parameter.matrix = layouts.front();
      parameter.override_bytes = [this, id, matrix = parameter.matrix](int64_t expert) {
        return bytes_of(id, expert, matrix);
      };
    }
  }
}

uint64_t BlockWeights::result_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [key, entry] : entries_) bytes += entry.result.size();
  return bytes;
}

std::vector<std::byte> BlockWeights::bytes_of(ParameterId id, int64_t expert,
                                              const Matrix& matrix) {
  if (!is_quantized(matrix.encoding)) return downcast_all(matrix.encoding, current(id, expert));
  const WeightEntry& entry = entry_of(id, expert);
  std::vector<std::byte> bytes(matrix.bytes());
  copy_tile(entry.quantized(), entry.result.data(), rows_of(model_.parameters[id].source(expert)),
            {0, entry.inputs}, bytes.data());
  return bytes;
}

void BlockWeights::flush(CompressedWriter* writer, CompressedWriter::Completed& done) {
  for (const auto& [key, entry] : std::exchange(entries_, {})) {
    if (writer == nullptr || entry.result.empty()) continue;
    const size_t index = entry.conversion - selection_.conversions.data();
    const uint64_t offset = entry.stored.offset - entry.conversion->source->offset;
    done[index] += entry.distortion;
    if (!entry.is_packed()) {
      writer->files().write(entry.conversion->name, offset, entry.result);
      continue;
    }
    const int64_t rows = entry.plain().rows;
    const TensorConverter& converter = writer->converter(index);
    converter.write(
        Range{0, rows}.shifted(static_cast<int64_t>(offset / entry.stored.bytes) * rows),
        entry.result.data(), writer->files());
    if (entry.recipe().static_input_scale)
      converter.write_input_scale(entry.input_absmax, writer->files());
  }
}

}  // namespace shardfit
