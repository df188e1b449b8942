// Writes the weight shards and the config.json of a compressed model.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "compress/rtn/tensor_converter.h"

namespace shardfit {

/// Writes the tensors of a selection. Every byte's position is fixed in advance, so the files do
/// not depend on the order of the work or on the number of threads.
class ModelWriter {
 public:
  /// Quantization errors of the conversions that are already written, by index in the selection.
  using Completed = std::map<size_t, QuantError>;

  /// The model and the selection must outlive the writer. No file is touched until `open`.
  ModelWriter(const ModelSource& model, const WeightSelection& selection, uint64_t shard_bytes);

  /// Returns the memory that each thread of `finish` needs.
  uint64_t thread_bytes() const { return thread_bytes_; }
  /// Estimates the host memory that grows with the number of tensors: headers, index and report.
  uint64_t bookkeeping_bytes() const;
  uint64_t tensor_bytes(size_t conversion) const;
  /// Returns the total size of the weight files, including headers.
  uint64_t file_bytes() const;

  /// Throws an IoError if the disk has no space for the weight files plus `extra_bytes`.
  void check_disk_space(const fs::path& folder, uint64_t extra_bytes) const;
  /// Checks the disk space, then creates or reopens the weight files.
  void open(const fs::path& folder, uint64_t extra_bytes = 0);
  /// Builds a converter on demand, because a model may have a million tensors.
  TensorConverter converter(size_t conversion) const;
  CheckpointWriter& files() { return *files_; }

  /// Returns a digest of the bytes that are currently on disk for a conversion.
  std::string digest(size_t conversion) const;

  /// Copies or RTN-quantizes every tensor that is not in `completed`, and writes config.json.
  CompressReport finish(std::span<const File> shards, int threads, const Completed& completed,
                        const Reporter& reporter);

 private:
  std::vector<std::vector<TensorInfo>> outputs() const;
  std::vector<float> shared_absmax(std::span<const File> shards,
                                   std::vector<RowPartition> partitions, int threads,
                                   const Reporter& reporter) const;
  CompressReport report_of(const std::vector<QuantError>& sums) const;

  const ModelSource& model_;
  const WeightSelection& selection_;
  uint64_t shard_bytes_;
  bool f32_scales_;
  uint64_t output_count_ = 0;
  uint64_t scratch_bytes_ = 0;
  uint64_t thread_bytes_ = 0;
  fs::path folder_;
  std::optional<CheckpointWriter> files_;
};

}  // namespace shardfit
