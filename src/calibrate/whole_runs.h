#pragma once

#include <functional>
#include <memory>

#include "calibrate/segment.h"
#include "runtime/executor.h"

/// Runs of a whole model on the crew's device. Its weights are streamed, so little of it is held.
namespace shardfit {

/// A model and its files.
struct Subject {
  std::shared_ptr<const Description> model;
  std::function<std::vector<File>()> open_shards;
};

/// Of a model that has been written, and has no tokenizer to read.
Subject subject_in(const fs::path& folder);

/// What such a run of `batch` sequences takes on the device, and on the host beside it.
std::pair<uint64_t, uint64_t> whole_run_bytes(const Description& model, int64_t context,
                                              int64_t batch, const Strides& strides,
                                              DeviceName device, int threads);

/// Text that the model writes, each sample from one random token on.
Samples generate_samples(const Subject& subject, int64_t count, int64_t length, int64_t batch,
                         uint64_t seed, const Crew& crew, const Reporter& reporter);

/// Keeps the original's logits for some samples on disk, to measure others against them.
class Yardstick {
 public:
  Yardstick(const Subject& original, Samples samples, const Crew& crew);

  int64_t tokens() const { return logits_.tokens(); }
  /// From the original, in nats a token.
  double divergence(const Subject& other) const;

 private:
  void score(const Subject& subject,
             const std::function<void(int64_t, std::span<float>)>& take) const;

  Samples samples_;
  const Crew& crew_;
  Spool logits_;
};

}  // namespace shardfit
