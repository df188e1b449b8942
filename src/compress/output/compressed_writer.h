// Provides the tensors and the config.json of a compressed model.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/writer/model_writer.h"
#include "compress/rtn/tensor_converter.h"

namespace shardfit {

class CompressedWriter final : public ModelWriter {
 public:
  /// Quantization errors of the conversions that are already written, by index in the selection.
  using Completed = std::map<size_t, QuantError>;

  /// The model and the selection must outlive the writer. No file is touched until `open`.
  CompressedWriter(const ModelSource& model, const WeightSelection& selection,
                   uint64_t shard_bytes);

  /// Returns the memory that each thread of `finish` needs.
  uint64_t thread_bytes() const { return thread_bytes_; }
  /// Estimates the host memory that grows with the number of tensors: headers, index and report.
  uint64_t bookkeeping_bytes() const;
  uint64_t tensor_bytes(size_t conversion) const;
  /// Builds the converter of a conversion that has a scheme.
  TensorConverter converter(size_t conversion) const;

  /// Returns a digest of the bytes that are currently on disk for a conversion.
  std::string digest(size_t conversion) const;

  /// Copies or RTN-quantizes every tensor that is not in `completed`, and writes config.json.
  CompressReport finish(std::span<const File> shards, int threads, const Completed& completed,
                        const Reporter& reporter);

 private:
  TensorGroups outputs() const override;
  std::vector<TensorInfo> outputs_of(size_t conversion) const;
  std::map<std::string, float> absmax_by_fused_name(std::span<const File> shards,
                                                    const Completed& completed, int threads,
                                                    const Reporter& reporter) const;
  CompressReport report_of(const std::vector<QuantError>& sums) const;

  const ModelSource& model_;
  const WeightSelection& selection_;
  bool f32_scales_;
  uint64_t output_count_ = 0;
  uint64_t thread_bytes_ = 0;
};

}  // namespace shardfit
