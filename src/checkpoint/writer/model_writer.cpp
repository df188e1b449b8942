#include "checkpoint/writer/model_writer.h"

#include <algorithm>

#include "checkpoint/writer/file_names.h"
#include "checkpoint/writer/output_folder.h"
#include "quant/quantize.h"

namespace shardfit {

// The tensor is treated as one column. Its elements are floats if they are checked, or else bytes.
TensorProvider copied_tensor(const TensorInfo& tensor, std::span<const File> shards,
                             bool refuses_nan) {
  const std::optional<Encoding> checked =
      refuses_nan ? encoding_of_dtype(tensor.dtype) : std::nullopt;
  const uint64_t size = checked ? bits_of(*checked) / 8 : 1;
  const RowPartition partition{static_cast<int64_t>(tensor.bytes / size), size};
  return {partition, round_up(partition.rows_per_block() * size, 64),
          [=, &tensor](const ShardWriter& files, Range rows, std::byte* scratch) {
            const std::span bytes(scratch, rows.size() * size);
            shards[tensor.shard].read_at(tensor.offset + rows.begin * size, bytes);
            if (checked) largest_magnitude({{*checked, rows.size(), 1}, scratch, tensor.name});
            files.write(tensor.name, rows.begin * size, bytes);
          }};
}

void ModelWriter::open(const fs::path& folder, uint64_t extra_bytes) {
  require_disk_space(folder, file_bytes() + extra_bytes);
  folder_ = folder;
  files_.emplace(folder, outputs(), shard_bytes_);
}

void ModelWriter::run_providers(size_t count,
                                const std::function<TensorProvider(size_t)>& provider_at,
                                int threads, std::string_view task,
                                const Reporter& reporter) const {
  std::vector<RowPartition> partitions(count);
  uint64_t scratch_bytes = 0;
  for (size_t index = 0; index < count; ++index) {
    const TensorProvider provider = provider_at(index);
    partitions[index] = provider.partition;
    scratch_bytes = std::max(scratch_bytes, provider.scratch_bytes);
  }
  for_each_row_block(partitions, threads, scratch_bytes, task, reporter,
                     [&](size_t index, Range rows, std::byte* scratch) {
                       provider_at(index).write(files(), rows, scratch);
                     });
}

void ModelWriter::close(int64_t parameters, const Json& config) {
  files().finish(parameters);
  write_file(folder_ / kModelConfigFile, config.dump(2) + "\n");
}

}  // namespace shardfit
