// Runs a whole model during calibration, to generate text or to measure KL divergence. The weights
// are streamed from disk, so these runs need little memory.
#pragma once

#include <functional>
#include <memory>

#include "calibrate/segment.h"
#include "runtime/executor.h"

namespace shardfit {

/// A model's graph and a function that opens its weight files.
struct Subject {
  std::shared_ptr<const Graph> model;
  std::function<std::vector<File>()> open_shards;
};

/// Opens a model that this job has written. The folder needs no tokenizer.
Subject subject_in(const fs::path& folder);

/// Returns the device bytes and the additional host bytes for a run of `batch` sequences.
std::pair<uint64_t, uint64_t> whole_run_bytes(const Graph& model, int64_t context, int64_t batch,
                                              const Strides& strides, DeviceName device,
                                              int threads);

/// Samples calibration text from the model. Each sample starts with one random token.
Samples generate_samples(const Subject& subject, int64_t count, int64_t length, int64_t batch,
                         uint64_t seed, const Crew& crew, const Reporter& reporter);

/// Measures the KL divergence of other models from the original. The original's log-probabilities
/// for the samples are kept on disk.
class Yardstick {
 public:
  Yardstick(const Subject& original, Samples samples, const Crew& crew);

  int64_t tokens() const { return logits_.tokens(); }
  /// Returns KL(original || other), in nats per token.
  double divergence(const Subject& other) const;

 private:
  void score(const Subject& subject,
             const std::function<void(int64_t, std::span<float>)>& take) const;

  Samples samples_;
  const Crew& crew_;
  Spool logits_;
};

}  // namespace shardfit
