#include "compress/output/compressed_writer.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "base/limits.h"
#include "compress/output/output_config.h"

namespace shardfit {

CompressedWriter::CompressedWriter(const ModelSource& model, const WeightSelection& selection,
                                   uint64_t shard_bytes)
    : ModelWriter(shard_bytes),
      model_(model),
      selection_(selection),
      f32_scales_(dequantizes_on_load(model, selection)) {
  for (size_t index = 0; index < selection.conversions.size(); ++index) {
    const TensorConversion& conversion = selection.conversions[index];
    output_count_ += outputs_of(index).size();
    thread_bytes_ =
        std::max(thread_bytes_, conversion.scheme
                                    ? converter(index).working_bytes()
                                    : copied_tensor(*conversion.source, {}, false).scratch_bytes);
  }
}

TensorConverter CompressedWriter::converter(size_t conversion) const {
  return {selection_.conversions.at(conversion), selection_.format, f32_scales_};
}

std::vector<TensorInfo> CompressedWriter::outputs_of(size_t conversion) const {
  const TensorConversion& item = selection_.conversions.at(conversion);
  return item.scheme ? converter(conversion).outputs() : std::vector{*item.source};
}

TensorGroups CompressedWriter::outputs() const {
  TensorGroups all(selection_.conversions.size());
  for (size_t index = 0; index < all.size(); ++index) all[index] = outputs_of(index);
  return all;
}

uint64_t CompressedWriter::bookkeeping_bytes() const {
  constexpr uint64_t kPerSource = 2 * kKiB;  // In the checkpoint, the selection and the report.
  constexpr uint64_t kPerOutput = 1 * kKiB;  // In the writer, the headers and the index.
  return kPerSource * selection_.conversions.size() + kPerOutput * output_count_;
}

uint64_t CompressedWriter::tensor_bytes(size_t conversion) const {
  uint64_t bytes = 0;
  for (const TensorInfo& tensor : outputs_of(conversion)) bytes += tensor.bytes;
  return bytes;
}

std::string CompressedWriter::digest(size_t conversion) const {
  constexpr size_t kDigestChars = 16;
  std::string all;
  for (const TensorInfo& tensor : outputs_of(conversion))
    all += files().digest(tensor.name).substr(0, kDigestChars);
  return all;
}

// Finds the absmax for NVFP4's global scale. Layers that vLLM fuses must share that scale.
std::map<std::string, float> CompressedWriter::absmax_by_fused_name(
    std::span<const File> shards, const Completed& completed, int threads,
    const Reporter& reporter) const {
  std::map<std::string, float> found;
  std::mutex mutex;
  const auto provider_at = [&](size_t index) -> TensorProvider {
    const TensorConversion& conversion = selection_.conversions[index];
    if (completed.contains(index) || !conversion.scheme ||
        !conversion.quantized_matrix().scaling.has_global_scale)
      return {};
    const TensorConverter rtn = converter(index);
    return {rtn.partition(), rtn.scratch_bytes(),
            [&, rtn](const ShardWriter& /*files*/, Range rows, std::byte* scratch) {
              const float block_absmax = largest_magnitude(rtn.read(shards, rows, scratch));
              const std::lock_guard lock(mutex);
              float& maximum = found[conversion.fused_name()];
              maximum = std::max(maximum, block_absmax);
            }};
  };
  run_providers(selection_.conversions.size(), provider_at, threads, "measuring", reporter);
  return found;
}

CompressReport CompressedWriter::finish(std::span<const File> shards, int threads,
                                        const Completed& completed, const Reporter& reporter) {
  std::vector<QuantError> sums(selection_.conversions.size());
  for (const auto& [index, distortion] : completed) sums.at(index) = distortion;
  const auto maxima = absmax_by_fused_name(shards, completed, threads, reporter);
  std::mutex mutex;
  const auto provider_at = [&](size_t index) -> TensorProvider {
    const TensorConversion& conversion = selection_.conversions[index];
    if (completed.contains(index)) return {};
    if (!conversion.scheme)
      return copied_tensor(*conversion.source, shards, conversion.role != TensorRole::buffer);
    const auto found = maxima.find(conversion.fused_name());
    const float absmax = found == maxima.end() ? 0 : found->second;
    const TensorConverter rtn = converter(index);
    return {rtn.partition(), rtn.scratch_bytes(),
            [&, rtn, index, absmax](const ShardWriter& to, Range rows, std::byte* scratch) {
              const QuantError error = rtn.convert(shards, rows, absmax, scratch, to);
              const std::lock_guard lock(mutex);
              sums[index] += error;
            }};
  };
  run_providers(sums.size(), provider_at, threads, "compressing", reporter);
  int64_t parameters = 0;
  for (const TensorConversion& conversion : selection_.conversions) {
    if (conversion.role != TensorRole::buffer)
      parameters += element_count(conversion.source->shape);
  }
  close(parameters, output_config(model_, selection_));
  return report_of(sums);
}

CompressReport CompressedWriter::report_of(const std::vector<QuantError>& sums) const {
  CompressReport report{.bytes = files().tensor_bytes(), .ignored = selection_.ignored};
  for (const auto& [name, tensor] : model_.checkpoint().tensors())
    report.source_bytes += tensor.bytes;
  for (size_t index = 0; index < sums.size(); ++index) {
    const TensorConversion& conversion = selection_.conversions[index];
    const std::string name =
        conversion.role == TensorRole::stacked_experts ? conversion.name : conversion.module();
    if (!conversion.scheme && !conversion.layer_recipe.pruning) {
      if (conversion.keep_reason != KeepReason::none)
        report.kept.push_back({name, conversion.keep_reason_text()});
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
