#include "compress/model_writer.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/safetensors/stream_writer.h"
#include "checkpoint/writer/output_folder.h"
#include "compress/output_config.h"

namespace shardfit {
namespace {

int64_t count_parameters(const Selection& selection) {
  int64_t count = 0;
  for (const Conversion& conversion : selection.conversions) {
    if (conversion.role != TensorRole::buffer) count += element_count(conversion.source->shape);
  }
  return count;
}

}  // namespace

ModelWriter::ModelWriter(const ModelSource& model, const Selection& selection, uint64_t shard_bytes)
    : model_(model),
      selection_(selection),
      shard_bytes_(shard_bytes),
      wide_scales_(asks_to_expand(model, selection)) {
  for (size_t index = 0; index < selection.conversions.size(); ++index) {
    const Converter each = converter(index);
    output_count_ += each.outputs().size();
    scratch_bytes_ = std::max(scratch_bytes_, each.scratch_bytes());
    thread_bytes_ = std::max(thread_bytes_, each.working_bytes());
  }
}

Converter ModelWriter::converter(size_t conversion) const {
  return {selection_.conversions.at(conversion), selection_.format, wide_scales_};
}

std::vector<std::vector<TensorInfo>> ModelWriter::outputs() const {
  std::vector<std::vector<TensorInfo>> all(selection_.conversions.size());
  for (size_t index = 0; index < all.size(); ++index) all[index] = converter(index).outputs();
  return all;
}

uint64_t ModelWriter::bookkeeping_bytes() const {
  constexpr uint64_t kPerSource = 2 * kKiB;  // In the checkpoint, the selection and the report.
  constexpr uint64_t kPerOutput = 1 * kKiB;  // In the writer, the headers and the index.
  return kPerSource * selection_.conversions.size() + kPerOutput * output_count_;
}

uint64_t ModelWriter::tensor_bytes(size_t conversion) const {
  uint64_t bytes = 0;
  for (const TensorInfo& tensor : converter(conversion).outputs()) bytes += tensor.bytes;
  return bytes;
}

std::string ModelWriter::digest(size_t conversion) const {
  constexpr size_t kEnough = 16;
  std::string all;
  for (const TensorInfo& tensor : converter(conversion).outputs())
    all += files_.value().digest(tensor.name).substr(0, kEnough);
  return all;
}

uint64_t ModelWriter::file_bytes() const {
  return CheckpointWriter::file_bytes(outputs(), shard_bytes_);
}

void ModelWriter::check_room(const fs::path& folder, uint64_t more_bytes) const {
  require_disk_space(folder, file_bytes() + more_bytes);
}

void ModelWriter::open(const fs::path& folder, uint64_t more_bytes) {
  check_room(folder, more_bytes);
  folder_ = folder;
  files_.emplace(folder, outputs(), shard_bytes_);
}

// Finds the absmax for NVFP4's global scale. Layers that vLLM fuses must share that scale.
std::vector<float> ModelWriter::shared_largest(std::span<const File> shards, std::vector<Cut> cuts,
                                               int threads, const Reporter& reporter) const {
  const std::vector<Conversion>& conversions = selection_.conversions;
  for (size_t index = 0; index < cuts.size(); ++index) {
    const Conversion& conversion = conversions[index];
    if (!conversion.scheme || !conversion.quantized().scaling.has_global_scale) cuts[index] = {};
  }
  std::map<std::string, float> by_layer;
  std::mutex mutex;
  for_each_piece(cuts, threads, scratch_bytes_, "measuring", reporter,
                 [&](size_t index, Range rows, std::byte* scratch) {
                   const float piece = converter(index).largest(shards, rows, scratch);
                   const std::lock_guard lock(mutex);
                   float& largest = by_layer[conversions[index].fused_name()];
                   largest = std::max(largest, piece);
                 });
  std::vector<float> largest(cuts.size());
  for (size_t index = 0; index < cuts.size(); ++index) {
    if (cuts[index].rows > 0) largest[index] = by_layer[conversions[index].fused_name()];
  }
  return largest;
}

CompressReport ModelWriter::finish(std::span<const File> shards, int threads, const Done& done,
                                   const Reporter& reporter) {
  std::vector<Cut> cuts(selection_.conversions.size());
  for (size_t index = 0; index < cuts.size(); ++index) cuts[index] = converter(index).cut();
  std::vector<QuantError> sums(cuts.size());
  for (const auto& [index, distortion] : done) {
    cuts.at(index) = {};
    sums[index] = distortion;
  }
  const std::vector<float> largest = shared_largest(shards, cuts, threads, reporter);
  std::mutex mutex;
  for_each_piece(cuts, threads, scratch_bytes_, "compressing", reporter,
                 [&](size_t index, Range rows, std::byte* scratch) {
                   const QuantError piece =
                       converter(index).convert(shards, rows, largest[index], scratch, *files_);
                   const std::lock_guard lock(mutex);
                   sums[index] += piece;
                 });
  files_->finish(count_parameters(selection_));
  write_file(folder_ / "config.json", output_config(model_, selection_).dump(2) + "\n");
  return report_of(sums);
}

CompressReport ModelWriter::report_of(const std::vector<QuantError>& sums) const {
  CompressReport report{.bytes = files_->tensor_bytes(), .ignored = selection_.ignored};
  for (const auto& [name, tensor] : model_.checkpoint().tensors())
    report.source_bytes += tensor.bytes;
  for (size_t index = 0; index < sums.size(); ++index) {
    const Conversion& conversion = selection_.conversions[index];
    const std::string name =
        conversion.role == TensorRole::stacked_experts ? conversion.name : conversion.module();
    if (!conversion.scheme && !conversion.treatment.pruning) {
      if (!conversion.reason.empty()) report.kept.push_back({name, conversion.reason});
      continue;
    }
    const QuantError& sum = sums[index];
    report.modules.push_back(
        {name, encoding_name(conversion.scheme ? conversion.quantized() : conversion.plain()),
         element_count(conversion.source->shape), tensor_bytes(index),
         sum.squared_weights > 0
             ? static_cast<float>(std::sqrt(sum.squared_error / sum.squared_weights))
             : 0});
  }
  return report;
}

}  // namespace shardfit
