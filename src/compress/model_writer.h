#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "compress/convert.h"

namespace shardfit {

/// Writes a selection's tensors. Each byte has its place beforehand, so the files depend on neither
/// the order of the work nor the number of threads.
class ModelWriter {
 public:
  /// Of the conversions that have been written already, by their places in the selection.
  using Done = std::map<size_t, Distortion>;

  /// The model and the selection must outlive it. It touches no file until `open`.
  ModelWriter(const AnyModel& model, const Selection& selection, uint64_t shard_bytes);

  /// What each thread of `finish` takes.
  uint64_t thread_bytes() const { return thread_bytes_; }
  /// The host memory that grows with the number of tensors, from their headers to the report.
  uint64_t bookkeeping_bytes() const;
  uint64_t tensor_bytes(size_t conversion) const;
  /// Of the weight files, headers and all.
  uint64_t file_bytes() const;

  /// Refuses a disk that has no room for the files and `more_bytes`.
  void check_room(const fs::path& folder, uint64_t more_bytes) const;
  /// Does that first.
  void open(const fs::path& folder, uint64_t more_bytes = 0);
  /// Each is made when it is wanted, since a model may have a million tensors.
  Converter converter(size_t conversion) const;
  CheckpointWriter& files() { return *files_; }

  /// Of what the files now hold for a conversion.
  std::string digest(size_t conversion) const;

  /// Copies the other tensors, or rounds them to nearest, and adds the config.
  CompressReport finish(std::span<const File> shards, int threads, const Done& done,
                        const Reporter& reporter);

 private:
  std::vector<std::vector<TensorInfo>> outputs() const;
  std::vector<float> shared_largest(std::span<const File> shards, std::vector<Cut> cuts,
                                    int threads, const Reporter& reporter) const;
  CompressReport report_of(const std::vector<Distortion>& sums) const;

  const AnyModel& model_;
  const Selection& selection_;
  uint64_t shard_bytes_;
  bool wide_scales_;
  uint64_t output_count_ = 0;
  uint64_t scratch_bytes_ = 0;
  uint64_t thread_bytes_ = 0;
  fs::path folder_;
  std::optional<CheckpointWriter> files_;
};

}  // namespace shardfit
