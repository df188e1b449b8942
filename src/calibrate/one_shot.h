// The entry point of calibrated compression, comparable to `oneshot` in llm-compressor.
#pragma once

#include "calibrate/needs.h"
#include "calibrate/whole_runs.h"
#include "checkpoint/writer/output_folder.h"
#include "compress/compression_spec.h"

namespace shardfit {

/// A compression job that runs the model on calibration data.
class OneShot {
 public:
  /// The referenced objects must outlive the job.
  struct Order {
    const ModelSource& files;
    const CompressionSpec& method;
    Subject original;
    text::PromptEncoder& codec;
    Workplace place;
    const Reporter& reporter;
  };

  /// Validates all that the checkpoint headers and the data set allow. With `ranks`, every rank
  /// must construct the job together, and rank 0 reads the data. With null, the job can only plan.
  OneShot(Order order, Transport* ranks);

  const Needs& needs() const { return needs_; }
  int64_t context() const { return context_; }
  /// Returns host memory outside the plan: the samples' tokens, tensor metadata and OpenBLAS.
  uint64_t overhead_bytes() const;

  /// Runs the job. Only rank 0 gets a filled report.
  CompressReport run(const RuntimeEnv& rig);

 private:
  Json::Object identity(std::span<const File> shards) const;
  void write_text(const Crew& crew);
  Json fit(const Crew& crew, std::span<const File> shards, const OutputFolder* folder) const;
  Calibrator::Settings settings(bool stretches) const;

  Order order_;
  Transport* ranks_;
  WeightSelection selection_;
  TextWanted wanted_;
  Text text_;
  int64_t tokens_ = 0;
  int64_t context_ = 0;
  Needs needs_;
};

}  // namespace shardfit
