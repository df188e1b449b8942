// The entry point of calibrated compression, comparable to `oneshot` in llm-compressor.
#pragma once

#include "checkpoint/writer/output_folder.h"
#include "checkpoint/writer/resume_state.h"
#include "compress/calibration/calibration_plan.h"
#include "compress/calibration/calibrator.h"
#include "compress/calibration/full_model.h"
#include "compress/compression_spec.h"

namespace shardfit {

class OneShot {
 public:
  /// The referenced objects must outlive the job.
  struct Request {
    const ModelSource& files;
    const CompressionSpec& method;
    CalibrationModel original;
    text::PromptEncoder& prompt_encoder;
    CalibrationResources resources;
    const Reporter& reporter;
  };

  /// Runs every check that needs only the checkpoint headers and the data set. With `ranks`, every
  /// rank must construct the job together, and rank 0 reads the data. If `ranks` is null, the job
  /// can only plan.
  OneShot(Request request, Transport* ranks);

  const CalibrationPlan& plan() const { return plan_; }
  /// Returns host memory outside the plan: the samples' tokens, tensor metadata and OpenBLAS.
  uint64_t overhead_bytes() const;

  /// Calibrates and compresses the model. The report is filled in only on rank 0.
  CompressReport run(const RuntimeEnv& env);

 private:
  /// Also reads the data set.
  CalibrationPlan make_plan();
  ResumeState::Identity identity(std::span<const File> shards) const;
  void generate_text(const CalibrationContext& ctx);
  Json fit(const CalibrationContext& ctx, std::span<const File> shards,
           const OutputFolder* folder) const;
  Calibrator::Settings settings(bool scales_channels) const;

  Request request_;
  Transport* ranks_;
  WeightSelection selection_;
  SampleSpec sample_spec_;
  CalibrationData data_;
  int64_t tokens_ = 0;
  CalibrationPlan plan_;
};

}  // namespace shardfit
