// Runs a whole model during calibration, to generate text or to measure KL divergence.
#pragma once

#include <functional>
#include <memory>

#include "compress/calibration/activation_store.h"
#include "compress/calibration/context.h"
#include "compress/calibration/samples.h"
#include "runtime/executor.h"

namespace shardfit {

struct CalibrationModel {
  std::shared_ptr<const Graph> model;
  std::function<std::vector<File>()> open_shards;
};

/// Opens a model that this job has written. The folder needs no tokenizer.
CalibrationModel open_written_model(const fs::path& folder);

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
