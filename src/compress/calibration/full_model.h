// Runs a whole model during calibration, to generate text or to measure KL divergence. The weights
// are streamed from disk, so these runs need little memory.
#pragma once

#include <functional>
#include <memory>

#include "compress/calibration/subgraph_executor.h"
#include "runtime/executor.h"

namespace shardfit {

/// A model's graph and a function that opens its weight files.
struct CalibrationModel {
  std::shared_ptr<const Graph> model;
  std::function<std::vector<File>()> open_shards;
};

/// Opens a model that this job has written. The folder needs no tokenizer.
CalibrationModel open_written_model(const fs::path& folder);

/// Returns the device bytes and the additional host bytes for a run of `batch` sequences.
std::pair<uint64_t, uint64_t> full_model_run_bytes(const Graph& model, int64_t context,
                                                   int64_t batch, const BatchSizes& batch_sizes,
                                                   DeviceName device, int threads);

/// Samples calibration text from the model. Each sample starts with one random token.
Samples generate_samples(const CalibrationModel& source, int64_t count, int64_t length,
                         int64_t batch, uint64_t seed, const CalibrationContext& ctx,
                         const Reporter& reporter);

/// Measures the KL divergence of other models from the original. The original's log-probabilities
/// for the samples are kept on disk.
class KlEvaluator {
 public:
  KlEvaluator(const CalibrationModel& original, Samples samples, const CalibrationContext& ctx);

  int64_t tokens() const { return log_probs_.tokens(); }
  /// Returns KL(original || other), in nats per token.
  double divergence(const CalibrationModel& other) const;

 private:
  void score(const CalibrationModel& source,
             const std::function<void(int64_t, std::span<float>)>& visit) const;

  Samples samples_;
  const CalibrationContext& ctx_;
  ActivationStore log_probs_;
};

}  // namespace shardfit
