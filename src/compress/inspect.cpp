#include "compress/inspect.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/formats/weight_reader.h"
#include "checkpoint/row_blocks.h"
#include "quant/quantize.h"
#include "quant/small_floats.h"

namespace shardfit {
namespace {

template <typename Bits>
int64_t count_unquantized_zeros(const std::byte* stored, int64_t count) {
  const auto* values = reinterpret_cast<const Bits*>(stored);
  return std::count_if(values, values + count,
                       [](Bits bits) { return static_cast<Bits>(bits << 1) == 0; });
}

/// Comparing codes is many times faster than decoding them.
int64_t count_quantized_zeros(const Matrix& part, const std::byte* packed, int64_t row) {
  const Scaling& scaling = part.scaling;
  const int bits = bits_of(part.encoding);
  const bool has_sign_bit = part.encoding <= Encoding::e2m1;
  const uint32_t mask = (1U << (has_sign_bit ? bits - 1 : bits)) - 1;
  const int bias = part.encoding >= Encoding::uint8 ? 1 << (bits - 1) : 0;
  const auto* codes = reinterpret_cast<const uint8_t*>(packed + row * part.row_bytes());
  const std::byte* scales = packed + part.offset(Plane::scales);
  const uint64_t zero_points = part.offset(Plane::zero_points);
  int64_t zeros = 0;
  int64_t block = part.block_of(row) * part.groups();
  for (int64_t start = 0; start < part.columns; start += scaling.group, ++block) {
    const int zero = scaling.zero_points ? static_cast<int8_t>(packed[zero_points + block]) : 0;
    const uint32_t compared = scale_at(scaling.type, scales, block) == 0 ? 0 : mask;
    const uint64_t end = std::min(start + scaling.group, part.columns) * bits;
    for (uint64_t bit = start * bits; bit < end; bit += bits) {
      const uint32_t field = (codes[bit / 8] | codes[(bit + bits - 1) / 8] << 8) >> bit % 8;
      zeros += ((field ^ (zero + bias)) & compared) == 0;
    }
  }
  return zeros;
}

int64_t count_zeros(const StoredWeight& weight, const Matrix& part, const std::byte* packed) {
  if (!is_quantized(part.encoding)) {
    largest_magnitude({part, packed, weight.name});  // Refuses NaN.
    const int64_t count = part.rows * part.columns;
    return part.encoding == Encoding::f32 ? count_unquantized_zeros<uint32_t>(packed, count)
                                          : count_unquantized_zeros<uint16_t>(packed, count);
  }
  int64_t zeros = 0;
  for (int64_t row = 0; row < part.rows; ++row) zeros += count_quantized_zeros(part, packed, row);
  return zeros;
}

std::vector<std::atomic<int64_t>> count_zeros(const std::vector<StoredWeight>& weights,
                                              const std::vector<File>& shards, int threads,
                                              const Reporter& reporter) {
  std::deque<WeightReader> readers;
  std::vector<RowPartition> partitions;
  uint64_t scratch_bytes = 0;
  for (const StoredWeight& weight : weights) {
    const Matrix& matrix = weight.matrix;
    readers.emplace_back(weight, shards, reporter);
    const RowPartition& partition =
        partitions.emplace_back(RowPartition{matrix.rows, matrix.row_bytes()});
    // A row block that starts on the last row of a scale block needs the most scales.
    const int64_t first = matrix.scaling.block_rows - 1;
    scratch_bytes =
        std::max(scratch_bytes, matrix.slice({first, first + partition.rows_per_block()}).bytes());
  }
  std::vector<std::atomic<int64_t>> zeros(weights.size());
  for_each_row_block(partitions, threads, scratch_bytes, "inspecting", reporter,
                     [&](size_t index, Range rows, std::byte* scratch) {
                       const StoredWeight& weight = weights[index];
                       readers[index].read(rows, scratch);
                       zeros[index] += count_zeros(weight, weight.matrix.slice(rows), scratch);
                     });
  return zeros;
}

bool is_quantization_parameter(std::string_view leaf) {
  return leaf.starts_with("weight_scale") || leaf == "weight_global_scale" ||
         leaf == "weight_zero_point" || leaf == "qzeros";
}

}  // namespace

Inspection inspect_model(const ModelSource& model, int threads, const Reporter& reporter) {
  const Checkpoint& checkpoint = model.checkpoint();
  std::vector<StoredWeight> weights =
      quantized_weights(checkpoint, read_quantization_config(model.config()));
  std::set<std::string> counted;
  for (const StoredWeight& weight : weights) {
    for (const TensorInfo* tensor : weight.all_tensors()) counted.insert(tensor->name);
  }
  const std::vector<File> shards = checkpoint.fetch();

  constexpr const char* kKey = "quantization_config";
  const bool has_config = section_with(model.config(), kKey)[kKey].given();
  Inspection inspection;
  struct Module {
    std::string encoding;
    int64_t largest = -1;
    Counts counts;
  };
  std::map<std::string, Module> modules;
  const auto add = [&](std::string_view tensor, const std::string& encoding, const Counts& counts) {
    Module& module = modules[std::string(parent_of(tensor).empty() ? tensor : parent_of(tensor))];
    if (counts.parameters > module.largest) module = {encoding, counts.parameters, module.counts};
    module.counts += counts;
    inspection.total += counts;
  };
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (counted.contains(name)) continue;
    if (has_config && is_quantization_parameter(leaf_of(name))) {
      fail("{}: tensor {} belongs to no weight that the quantization_config describes",
           checkpoint.file_of(tensor), quote(name));
    }
    const bool has_parameters =
        model.role_of(tensor) != TensorRole::buffer && !model.is_tied_lm_head(tensor);
    if (has_parameters && tensor.bytes > 0 && encoding_of_dtype(tensor.dtype)) {
      weights.push_back(unquantized_weight(tensor));
    } else {
      add(name, ascii_lower(tensor.dtype),
          {.parameters = has_parameters ? element_count(tensor.shape) : 0, .bytes = tensor.bytes});
    }
  }

  const auto zeros = count_zeros(weights, shards, threads, reporter);
  for (size_t index = 0; index < weights.size(); ++index) {
    const StoredWeight& weight = weights[index];
    Counts counts{.parameters = element_count(weight.shape), .zero_parameters = zeros[index]};
    if (is_quantized(weight.matrix.encoding)) counts.quantized_parameters = counts.parameters;
    for (const TensorInfo* tensor : weight.all_tensors()) counts.bytes += tensor->bytes;
    add(weight.name, encoding_name(weight.matrix), counts);
  }
  for (const auto& [name, module] : modules)
    inspection.modules.push_back({name, module.encoding, module.counts});
  std::ranges::stable_sort(inspection.modules, in_layer_order, &InspectedModule::name);
  return inspection;
}

}  // namespace shardfit
