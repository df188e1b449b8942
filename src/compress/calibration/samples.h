// Reads calibration samples from a data set, and distributes them among ranks.
#pragma once

#include <vector>

#include "distributed/transport.h"
#include "model/families/model_config.h"
#include "shardfit/compress.h"
#include "text/prompt_encoder.h"

namespace shardfit {

using Samples = std::vector<std::vector<TokenId>>;

int64_t count_tokens(const Samples& samples);
int64_t max_sample_length(const Samples& samples);
/// Returns the leading samples, each cut to `length`, up to a total of `tokens` tokens.
Samples truncate_samples(const Samples& samples, int64_t length, int64_t tokens);

/// The number and length of the calibration samples that the options ask for.
struct SampleSpec {
  static constexpr int64_t kHeldOutLength = 256;
  static constexpr int64_t kHeldOutTokens = 768;
  // Generated held-out text is short, because every decode step streams all the weights.
  static constexpr int64_t kGeneratedHeldOutLength = 32;
  static constexpr int64_t kGeneratedHeldOutCount = 8;

  SampleSpec(const CompressOptions& options, const ModelConfig& config);

  int64_t count;
  int64_t length;
};

struct CalibrationData {
  Samples calibration;
  Samples held_out;  ///< Empty if calibration uses the whole data set.
};

/// With `shuffle`, this scans the whole data set with reservoir sampling.
CalibrationData read_calibration_data(const CompressOptions& options, const ModelConfig& config,
                                      text::PromptEncoder& prompt_encoder,
                                      const Reporter& reporter);

/// Copies rank 0's samples to every rank.
void broadcast(Samples& samples, Transport& ranks);
/// Samples are assigned round-robin.
Samples samples_of_rank(const Samples& samples, int rank, int ranks);

}  // namespace shardfit
