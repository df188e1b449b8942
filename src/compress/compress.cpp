#include "compress/compress.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "base/error.h"
#include "checkpoint/safetensors_writer.h"
#include "compress/compatibility.h"
#include "compress/convert.h"
#include "compress/output_config.h"
#include "compress/output_folder.h"
#include "compress/side_files.h"

namespace shardfit {
namespace {

/// Converts all tensors. Each thread reads, encodes and writes pieces of its own, and each byte has
/// its place beforehand, so the files do not depend on the number of threads.
class Job {
 public:
  Job(const Selection& selection, bool wide_scales, const ThreadAllowance& allow_threads,
      const Reporter& reporter)
      : conversions_(selection.conversions), reporter_(reporter) {
    uint64_t thread_bytes = 0;
    for (const Conversion& conversion : conversions_) {
      const Converter& converter =
          converters_.emplace_back(conversion, selection.format, wide_scales);
      cuts_.push_back(converter.cut());
      outputs_.push_back(converter.outputs());
      scratch_bytes_ = std::max(scratch_bytes_, converter.scratch_bytes());
      thread_bytes = std::max(thread_bytes, converter.working_bytes());
    }
    threads_ = allow_threads(thread_bytes);
  }

  const std::vector<std::vector<TensorInfo>>& outputs() const { return outputs_; }

  std::vector<Distortion> run(std::span<const File> shards, const CheckpointWriter& writer) const {
    const std::vector<float> largest = shared_largest(shards);
    std::vector<Distortion> sums(converters_.size());
    std::mutex mutex;
    for_each_piece(cuts_, threads_, scratch_bytes_, "compressing", reporter_,
                   [&](size_t index, Range rows, std::byte* scratch) {
                     const Distortion piece =
                         converters_[index].convert(shards, rows, largest[index], scratch, writer);
                     const std::lock_guard lock(mutex);
                     sums[index] += piece;
                   });
    return sums;
  }

 private:
  /// For NVFP4's global scale, which layers that vLLM fuses must share.
  std::vector<float> shared_largest(std::span<const File> shards) const {
    std::vector<Cut> cuts = cuts_;
    for (size_t index = 0; index < cuts.size(); ++index) {
      const Conversion& conversion = conversions_[index];
      if (!conversion.scheme || !conversion.quantized().scaling.divided) cuts[index] = {};
    }
    std::map<std::string, float> by_layer;
    std::mutex mutex;
    for_each_piece(cuts, threads_, scratch_bytes_, "measuring", reporter_,
                   [&](size_t index, Range rows, std::byte* scratch) {
                     const float piece = converters_[index].largest(shards, rows, scratch);
                     const std::lock_guard lock(mutex);
                     float& largest = by_layer[conversions_[index].fused_name()];
                     largest = std::max(largest, piece);
                   });
    std::vector<float> largest(cuts.size());
    for (size_t index = 0; index < cuts.size(); ++index) {
      if (cuts[index].rows > 0) largest[index] = by_layer[conversions_[index].fused_name()];
    }
    return largest;
  }

  const std::vector<Conversion>& conversions_;
  const Reporter& reporter_;
  std::vector<Converter> converters_;
  std::vector<Cut> cuts_;
  std::vector<std::vector<TensorInfo>> outputs_;
  uint64_t scratch_bytes_ = 0;
  int threads_ = 1;
};

int64_t count_parameters(const Selection& selection) {
  int64_t count = 0;
  for (const Conversion& conversion : selection.conversions) {
    if (conversion.role != Role::buffer) count += element_count(conversion.source->shape);
  }
  return count;
}

void list_modules(const Selection& selection, const Job& job, const std::vector<Distortion>& sums,
                  CompressReport& report) {
  for (size_t index = 0; index < sums.size(); ++index) {
    const Conversion& conversion = selection.conversions[index];
    const std::string name =
        conversion.role == Role::stacked_experts ? conversion.name : conversion.module();
    if (!conversion.reason.empty()) report.kept.push_back({name, conversion.reason});
    if (!conversion.scheme) continue;
    CompressedModule module{name, encoding_name(conversion.quantized()),
                            element_count(conversion.source->shape)};
    for (const TensorInfo& tensor : job.outputs()[index]) module.bytes += tensor.bytes;
    const Distortion& sum = sums[index];
    module.error = sum.weights > 0 ? static_cast<float>(std::sqrt(sum.error / sum.weights)) : 0;
    report.modules.push_back(std::move(module));
  }
}

}  // namespace

CompressReport compress_model(std::shared_ptr<hub::Source> source, const CompressOptions& options,
                              const ThreadAllowance& allow_threads, const Reporter& reporter) {
  // All that can be refused is, before the weights are downloaded.
  if (options.max_shard_size == 0) fail("--max-shard-size must be above 0");
  const Schemes schemes(options);
  const AnyModel model(std::move(source), reporter);
  const Selection selection = select_weights(model, schemes, options);
  const Job job(selection, asks_to_expand(model, selection), allow_threads, reporter);
  const fs::path& source_folder = model.source().folder();
  OutputFolder folder(options.output, options.overwrite, source_folder);

  CompressReport report{.ignored = selection.ignored,
                        .warnings = warnings_for(model, schemes, selection)};
  for (const std::string& warning : report.warnings) reporter.warn(warning);
  for (const fs::path& name : fetch_side_files(model)) folder.copy(source_folder / name, name);

  const std::vector<File> shards = model.checkpoint().fetch();
  CheckpointWriter writer(folder.path(), job.outputs(), options.max_shard_size);
  list_modules(selection, job, job.run(shards, writer), report);
  writer.finish(count_parameters(selection));
  write_file(folder.path() / "config.json", output_config(model, selection).dump(2) + "\n");
  folder.commit();

  report.bytes = writer.tensor_bytes();
  for (const auto& [name, tensor] : model.checkpoint().tensors())
    report.source_bytes += tensor.bytes;
  return report;
}

}  // namespace shardfit
