#include "compress/output/model_writer.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/safetensors/stream_writer.h"
#include "checkpoint/writer/output_folder.h"
#include "compress/output/output_config.h"

namespace shardfit {
namespace {

int64_t count_parameters(const WeightSelection& selection) {
  int64_t count = 0;
  for (const TensorConversion& conversion : selection.conversions) {
    if (conversion.role != TensorRole::buffer) count += element_count(conversion.source->shape);
  }
  return count;
}

}  // namespace

ModelWriter::ModelWriter(const ModelSource& model, const WeightSelection& selection,
                         uint64_t shard_bytes)
    : model_(model),
      selection_(selection),
      shard_bytes_(shard_bytes),
      f32_scales_(dequantizes_on_load(model, selection)) {
  for (size_t index = 0; index < selection.conversions.size(); ++index) {
    const TensorConverter tensor_converter = converter(index);
    output_count_ += tensor_converter.outputs().size();
    scratch_bytes_ = std::max(scratch_bytes_, tensor_converter.scratch_bytes());
    thread_bytes_ = std::max(thread_bytes_, tensor_converter.working_bytes());
  }
}

TensorConverter ModelWriter::converter(size_t conversion) const {
  return {selection_.conversions.at(conversion), selection_.format, f32_scales_};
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
  constexpr size_t kDigestChars = 16;
  std::string all;
  for (const TensorInfo& tensor : converter(conversion).outputs())
    all += files_.value().digest(tensor.name).substr(0, kDigestChars);
  return all;
}

uint64_t ModelWriter::file_bytes() const {
  return CheckpointWriter::file_bytes(outputs(), shard_bytes_);
}

void ModelWriter::check_disk_space(const fs::path& folder, uint64_t extra_bytes) const {
  require_disk_space(folder, file_bytes() + extra_bytes);
}

void ModelWriter::open(const fs::path& folder, uint64_t extra_bytes) {
  check_disk_space(folder, extra_bytes);
  folder_ = folder;
  files_.emplace(folder, outputs(), shard_bytes_);
}

// Finds the absmax for NVFP4's global scale. Layers that vLLM fuses must share that scale.
std::vector<float> ModelWriter::shared_absmax(std::span<const File> shards,
                                              std::vector<RowPartition> partitions, int threads,
                                              const Reporter& reporter) const {
  const std::vector<TensorConversion>& conversions = selection_.conversions;
  for (size_t index = 0; index < partitions.size(); ++index) {
    const TensorConversion& conversion = conversions[index];
    if (!conversion.scheme || !conversion.quantized_matrix().scaling.has_global_scale)
      partitions[index] = {};
  }
  std::map<std::string, float> by_layer;
  std::mutex mutex;
  for_each_row_block(partitions, threads, scratch_bytes_, "measuring", reporter,
                     [&](size_t index, Range rows, std::byte* scratch) {
                       const float block_absmax = converter(index).absmax(shards, rows, scratch);
                       const std::lock_guard lock(mutex);
                       float& maximum = by_layer[conversions[index].fused_name()];
                       maximum = std::max(maximum, block_absmax);
                     });
  std::vector<float> maximum(partitions.size());
  for (size_t index = 0; index < partitions.size(); ++index) {
    if (partitions[index].rows > 0) maximum[index] = by_layer[conversions[index].fused_name()];
  }
  return maximum;
}

CompressReport ModelWriter::finish(std::span<const File> shards, int threads,
                                   const Completed& completed, const Reporter& reporter) {
  std::vector<RowPartition> partitions(selection_.conversions.size());
  for (size_t index = 0; index < partitions.size(); ++index)
    partitions[index] = converter(index).partition();
  std::vector<QuantError> sums(partitions.size());
  for (const auto& [index, distortion] : completed) {
    partitions.at(index) = {};
    sums[index] = distortion;
  }
  const std::vector<float> absmax = shared_absmax(shards, partitions, threads, reporter);
  std::mutex mutex;
  for_each_row_block(partitions, threads, scratch_bytes_, "compressing", reporter,
                     [&](size_t index, Range rows, std::byte* scratch) {
                       const QuantError block_sums =
                           converter(index).convert(shards, rows, absmax[index], scratch, *files_);
                       const std::lock_guard lock(mutex);
                       sums[index] += block_sums;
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
    const TensorConversion& conversion = selection_.conversions[index];
    const std::string name =
        conversion.role == TensorRole::stacked_experts ? conversion.name : conversion.module();
    if (!conversion.scheme && !conversion.layer_recipe.pruning) {
      if (!conversion.keep_reason.empty()) report.kept.push_back({name, conversion.keep_reason});
      continue;
    }
    const QuantError& sum = sums[index];
    report.modules.push_back(
        {name,
         encoding_name(conversion.scheme ? conversion.quantized_matrix()
                                         : conversion.source_matrix()),
         element_count(conversion.source->shape), tensor_bytes(index),
         sum.squared_weights > 0
             ? static_cast<float>(std::sqrt(sum.squared_error / sum.squared_weights))
             : 0});
  }
  return report;
}

}  // namespace shardfit
