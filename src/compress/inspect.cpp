#include "compress/inspect.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <set>

#include "base/strings.h"
#include "checkpoint/safetensors_writer.h"
#include "checkpoint/weight_reader.h"
#include "compress/pieces.h"
#include "encoding/quantize.h"

namespace shardfit {
namespace {

template <typename Bits>
int64_t count_plain_zeros(const std::byte* stored, int64_t count) {
  const auto* values = reinterpret_cast<const Bits*>(stored);
  return std::count_if(values, values + count,
                       [](Bits bits) { return static_cast<Bits>(bits << 1) == 0; });
}

int64_t count_zeros(const StoredWeight& weight, const Matrix& part, const std::byte* packed) {
  if (!is_quantized(part.encoding)) {
    largest_magnitude({part, packed, weight.name});  // Refuses NaN.
    const int64_t count = part.rows * part.columns;
    return part.encoding == Encoding::f32 ? count_plain_zeros<uint32_t>(packed, count)
                                          : count_plain_zeros<uint16_t>(packed, count);
  }
  int64_t zeros = 0;
  std::vector<float> values(part.columns);
  for (int64_t row = 0; row < part.rows; ++row) {
    decode_tile(part, packed, {row, row + 1}, {0, part.columns}, values.data());
    zeros += std::ranges::count(values, 0.0F);
  }
  return zeros;
}

std::vector<std::atomic<int64_t>> count_zeros(const std::vector<StoredWeight>& weights,
                                              const std::vector<File>& shards, int threads,
                                              const Reporter& reporter) {
  std::deque<WeightReader> readers;
  std::vector<Cut> cuts;
  uint64_t scratch_bytes = 0;
  for (const StoredWeight& weight : weights) {
    const Matrix& matrix = weight.matrix;
    readers.emplace_back(weight, shards, reporter);
    const Cut& cut = cuts.emplace_back(Cut{matrix.rows, matrix.row_bytes()});
    // A piece that starts on the last row of a block has the most scales.
    const int64_t first = matrix.scaling.block_rows - 1;
    scratch_bytes =
        std::max(scratch_bytes, matrix.slice({first, first + cut.piece_rows()}).bytes());
  }
  std::vector<std::atomic<int64_t>> zeros(weights.size());
  for_each_piece(cuts, threads, scratch_bytes, "inspecting", reporter,
                 [&](size_t index, Range rows, std::byte* scratch) {
                   const StoredWeight& weight = weights[index];
                   readers[index].read(rows, scratch);
                   zeros[index] += count_zeros(weight, weight.matrix.slice(rows), scratch);
                 });
  return zeros;
}

/// Gathers tensors into their modules.
class Tally {
 public:
  void add(std::string_view tensor, const std::string& encoding, const Counts& counts) {
    const std::string_view module = parent_of(tensor).empty() ? tensor : parent_of(tensor);
    Entry& entry = entries_[std::string(module)];
    if (counts.parameters > entry.largest) {
      entry.largest = counts.parameters;
      entry.encoding = encoding;
    }
    entry.counts += counts;
    total_ += counts;
  }

  Inspection result() const {
    Inspection inspection{total_};
    for (const auto& [name, entry] : entries_) {
      inspection.modules.push_back({name, entry.encoding, entry.counts});
    }
    std::ranges::stable_sort(inspection.modules, in_layer_order, &InspectedModule::name);
    return inspection;
  }

 private:
  struct Entry {
    std::string encoding;
    int64_t largest = -1;
    Counts counts;
  };

  std::map<std::string, Entry> entries_;
  Counts total_;
};

}  // namespace

Inspection inspect_model(const AnyModel& model, int threads, const Reporter& reporter) {
  const Checkpoint& checkpoint = model.checkpoint();
  std::vector<StoredWeight> weights =
      quantized_weights(checkpoint, read_quantization_config(model.config()));
  std::set<std::string> counted;
  for (const StoredWeight& weight : weights) {
    for (const TensorInfo* tensor : weight.all_tensors()) counted.insert(tensor->name);
  }
  const std::vector<File> shards = checkpoint.fetch();

  Tally tally;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (counted.contains(name)) continue;
    const bool has_parameters =
        model.role_of(tensor) != Role::buffer && !model.is_tied_copy(tensor);
    if (has_parameters && tensor.bytes > 0 && encoding_of_dtype(tensor.dtype)) {
      weights.push_back(plain_weight(tensor));
    } else {
      tally.add(
          name, ascii_lower(tensor.dtype),
          {.parameters = has_parameters ? element_count(tensor.shape) : 0, .bytes = tensor.bytes});
    }
  }

  const auto zeros = count_zeros(weights, shards, threads, reporter);
  for (size_t index = 0; index < weights.size(); ++index) {
    const StoredWeight& weight = weights[index];
    Counts counts{.parameters = element_count(weight.shape), .zero_parameters = zeros[index]};
    if (is_quantized(weight.matrix.encoding)) counts.quantized_parameters = counts.parameters;
    for (const TensorInfo* tensor : weight.all_tensors()) counts.bytes += tensor->bytes;
    tally.add(weight.name, encoding_name(weight.matrix), counts);
  }
  return tally.result();
}

}  // namespace shardfit
